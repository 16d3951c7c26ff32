// Runs a planned step: a list of instructions over buffers that hold one row for each new token.
//
// A call's tokens lie sequence by sequence, and are run a chunk at a time. Nothing after the last op that has a state
// matters for a token whose logits are not wanted, so from there on, in the *tail*, only the wanted rows are computed.
#pragma once
#include "attention.h"
#include "experts.h"
#include "pieces.h"
#include "recurrence.h"

namespace qc {

// These mirror qcompile/runtime/cpu/instructions.py, which describes them.
enum class Code : int {
  LINEAR, EXPERTS, CONVOLVE, SCAN, TOP_KEYS, CROSS_ATTEND, ATTEND, APPEND, TOKEN, EMBED, LOOK_UP, COPY, TRANSFORM, ROPE,
  SOFTMAX, TOP_K, REDUCE, DOT, PICK, SCATTER, POINTWISE,
};

enum class Index : int { MASK, POSITION, SLOT };

struct Operand {
  int buffer, offset, step, stride;
};

struct Instruction {
  Code code;
  int count, width;
  Operand out, in[5];
  Function function;
  Index index;
  int size, depth;
  const int* runs;
  Layer layer;
  Heads heads;
  Recurrence recurrence;
};

struct Buffer {
  Matrix rows;
  bool tall;
};

struct Plan {
  const Instruction* instructions;
  const Buffer* buffers;
  int instruction_count, buffer_count, tail, logits;
  Type cache_type;
  int ring_pages;
  i64 page_bytes, window_bytes, state_bytes;
  i64 embedding_rows, vocabulary, first_position, end_position;
};

// A plan with scratch memory. `qc_open` makes it.
struct Session {
  Plan plan;
  Buffer* buffers;  // the plan's, with memory for the activations
  Workspace workspace;
  int* finished;  // see `Attention::run`
  i64 row_room;   // see `Linear`
  int threads, rows, sequences;
  bool looks_up_slots;
};

// The arguments of `qc_advance`. The tokens and their positions lie run by run.
struct Call {
  const Run* runs;
  int count;
  const i64 *tokens, *positions;
};

class Chunk {
 public:
  // Tokens [first, end) of a call, on one thread of a team.
  Chunk(const Session& session, const Call& call, i64 first, i64 end, Team& team)
      : session_(session), call_(call), team_(team), common_(session.workspace.common()),
        own_(session.workspace.own(team)) {
    i64 start = 0;
    for (const Run* run = call.runs; run < call.runs + call.count; start += run++->count) {
      const i64 from = max(first, start), to = min(end, start + run->count);
      if (from < to) add({run, from, 0, int(run->length + from - start), int(to - from)});
    }
  }

  // Gives the end of the logits that it has written.
  float* run(float* logits) {
    const Plan& plan = session_.plan;
    logits_ = logits;
    run(plan.instructions, plan.instructions + plan.tail);
    keep_wanted_rows();
    if (rows_) run(plan.instructions + plan.tail, plan.instructions + plan.instruction_count);
    return logits + rows_ * plan.vocabulary;
  }

 private:
  const Session& session_;
  const Call& call_;
  Team& team_;
  u8 *common_, *own_;
  float* logits_;
  Part parts_[CHUNK_ROWS];
  u16 part_of_[CHUNK_ROWS];  // for each row
  int count_ = 0, rows_ = 0;

  void add(Part part) {
    part.row = rows_;
    for (int row = rows_; row < rows_ + part.count; row++) part_of_[row] = count_;
    parts_[count_++] = part, rows_ += part.count;
  }

  // Drops the tokens whose logits are not wanted, and moves the other rows of each buffer up.
  void keep_wanted_rows() {
    const int count = count_;
    bool has_moved = false;
    count_ = rows_ = 0;
    for (int index = 0; index < count; index++) {
      const Part part = parts_[index];
      const int dropped = max<i64>(0, part.run->length + part.run->count - part.run->keep - part.slot);
      if (dropped >= part.count) continue;
      if (const int from = part.row + dropped; from != rows_) {
        has_moved = true;
        team_.split(session_.plan.buffer_count, [&](i64 number) {
          const auto [rows, tall] = session_.buffers[number];
          if (tall) __builtin_memmove(rows[rows_], rows[from], (part.count - dropped) * rows.stride * sizeof(float));
        });
      }
      add({part.run, part.token + dropped, 0, part.slot + dropped, part.count - dropped});
    }
    if (has_moved) team_.barrier();
  }

  void run(const Instruction* next, const Instruction* end) {
    const int rows = rows_;
    for (const Instruction* warmed = next; next < end;) {
      if (next->code == Code::LINEAR) {
        Linear linear(next->layer, rows, common_, own_, session_.row_room);
        linear.run(team_, matrix(next->in[0]), matrix(next->in[1]), matrix(next->out));
        next++;
      } else if (next->code == Code::EXPERTS) {
        route(*next++, rows);
      } else if (next->code == Code::CONVOLVE || next->code == Code::SCAN) {
        recur(*next++);
      } else if (next->code == Code::TOP_KEYS) {
        choose_keys(*next++, rows);
      } else if (next->code == Code::ATTEND || next->code == Code::CROSS_ATTEND) {
        attend(*next++);
      } else if (is_wide(*next)) {
        run_columns(*next++);
      } else {  // a token's own row goes through all the instructions that need no other, with no barrier between
        const Instruction* first = next;
        while (next < end && next->code > Code::ATTEND && !is_wide(*next)) next++;
        team_.split(rows, [&](i64 row) {
          for (const Instruction* instruction = first; instruction < next; instruction++) run_row(*instruction, row);
        });
      }
      if (warmed < next) {
        for (warmed = next; warmed < end && warmed->code != Code::LINEAR;) warmed++;
        if (warmed < end) Linear::warm(warmed->layer, team_);
      }
      team_.barrier();
    }
  }

  Matrix matrix(Operand operand) const {
    if (operand.buffer < 0) return {};
    const Matrix& rows = session_.buffers[operand.buffer].rows;
    return {(operand.buffer == session_.plan.logits ? logits_ : rows.data) + operand.offset, rows.stride};
  }

  Cache cache_of(const Part& part) const { return {session_.plan.cache_type, part.run->pages, part.run->windows}; }

  i64 table_row(Index index, const Part& part, int position) const {
    if (index == Index::MASK) return cache_of(part).is_real(part.slot + position);
    const i64 value = index == Index::SLOT ? part.slot + position : call_.positions[part.token + position];
    return value - session_.plan.first_position;
  }

  void attend(const Instruction& op) {
    const bool causal = op.code == Code::ATTEND;
    const Matrix in = matrix(op.in[0]), out = matrix(op.out), choices = matrix(op.in[1]);
    Queries queries[CHUNK_ROWS];
    for (int index = 0; index < count_; index++) {
      const Part& part = parts_[index];
      queries[index] = {causal ? cache_of(part) : Cache{session_.plan.cache_type, part.run->cross},
                        {in[part.row], 0, op.in[0].step, in.stride},
                        {out[part.row], 0, op.out.step, out.stride},
                        causal ? part.slot : int(part.run->cross_length) - 1,
                        part.count,
                        causal,
                        {choices[part.row], choices.stride}};
    }
    const auto run = parts.attend[int(queries->cache.storage(op.heads))];
    run(op.heads, session_.sequences, common_, own_, team_, queries, count_, session_.finished);
  }

  void choose_keys(const Instruction& op, int rows) {
    const Matrix q = matrix(op.in[0]), weights = matrix(op.in[1]), choices = matrix(op.out);
    IndexerQuery queries[CHUNK_ROWS];
    for (int row = 0; row < rows; row++) {
      const Part& part = parts_[part_of_[row]];
      const int slot = part.slot + row - part.row, length = part.run->length + part.run->count;
      queries[row] = {{q[row], op.in[0].step}, weights[row], choices[row], cache_of(part), slot, length};
    }
    parts.choose_keys(op.heads, op.width - 1, common_, own_, team_, queries, rows);
  }

  void route(const Instruction& op, int rows) {
    const Matrix x = matrix(op.in[0]), chosen = matrix(op.in[1]), y = matrix(op.out);
    const auto routes = [&](int choice) {
      const int row = choice / op.count, i = choice % op.count;
      return Route{i64(chosen[row][i]), row * x.stride + i * op.in[0].step, row * y.stride + i * op.out.step};
    };
    run_experts(op.layer, team_, rows * op.count, routes, x.data, y.data, common_, own_);
  }

  void recur(const Instruction& op) const {
    const Matrix first = matrix(op.in[0]), y = matrix(op.out);
    if (op.code == Code::CONVOLVE) return convolve(op.recurrence, {parts_, count_}, first, y, team_);
    const ScanOperands operands = {first, matrix(op.in[1]), matrix(op.in[2]), matrix(op.in[3]), matrix(op.in[4]), y};
    parts.scan(op.recurrence, {parts_, count_}, operands, team_);
  }

  // Whether the team shares an instruction's columns, as it has too few rows. Such work is usually on the logits.
  bool is_wide(const Instruction& op) const {
    return op.width >= 1 << 14 && op.count == 1 && (op.code == Code::SCATTER || op.code == Code::POINTWISE) &&
           rows_ < team_.size;
  }

  void run_columns(const Instruction& op) const {
    const auto column = [&](int id) { return min<int>(op.width, 16 * team_.first_task(ceil_div(op.width, 16), id)); };
    const int first = column(team_.id), end = column(team_.id + 1);
    for (int row = 0; row < rows_; row++) {
      const auto in = [&](int i) { return matrix(op.in[i])[row]; };
      const auto rest = [&](int i) { return Strided{in(i) + i64(first) * op.in[i].stride, op.in[i].stride}; };
      float* out = matrix(op.out)[row];
      if (op.code == Code::SCATTER) scatter(op.function, in(0), op.width, in(1), in(2), op.size, first, end, out);
      else pointwise(op.function, rest(0), rest(1), rest(2), end - first, out + first);
    }
  }

  void run_row(const Instruction& op, int row) const {
    const Part& part = parts_[part_of_[row]];
    const int position = row - part.row;
    float* out = matrix(op.out)[row];
    const float *a = matrix(op.in[0])[row], *b = matrix(op.in[1])[row], *c = matrix(op.in[2])[row];
    if (op.code == Code::TOKEN) {
      *out = call_.tokens[part.token + position];
    } else if (op.code == Code::LOOK_UP) {
      __builtin_memcpy(out, matrix(op.in[0])[table_row(op.index, part, position)], op.width * sizeof(float));
    } else if (op.code == Code::COPY) {
      for (const int* run = op.runs; run < op.runs + 3 * op.count; run += 3) copy(a + run[1], run[2], out + run[0]);
    } else {
      for (int i = 0; i < op.count; i++) {
        if (op.code == Code::APPEND) cache_of(part).append(op.heads, i, part.slot + position, a, b);
        else run_piece(op, a, b, c, out);
        out += op.out.step, a += op.in[0].step, b += op.in[1].step, c += op.in[2].step;
      }
    }
  }

  void run_piece(const Instruction& op, const float* a, const float* b, const float* c, float* out) const {
    switch (op.code) {
      case Code::EMBED:
        return is_index(*a, op.layer.kernel->layout.rows) ? embed(op.layer, i64(*a), out) : spoil(op.width, out);
      case Code::TRANSFORM: return transform(op.layer, a, reinterpret_cast<float*>(own_), out);
      case Code::ROPE: return rope(a, b, c, op.width / 2, out);
      case Code::SOFTMAX: return softmax(a, op.width, out);
      case Code::TOP_K: return top_k(a, op.size, op.width / 2, out);
      case Code::REDUCE: return reduce(op.function, a, op.size, out);
      case Code::DOT: return dot(a, b, op.size, op.in[1].stride, op.width, out);
      case Code::PICK: return pick(a, op.size, op.depth, b, op.width / op.depth, out);
      case Code::SCATTER: return scatter(op.function, a, op.width, b, c, op.size, 0, op.width, out);
      default:
        pointwise(op.function, {a, op.in[0].stride}, {b, op.in[1].stride}, {c, op.in[2].stride}, op.width, out);
    }
  }
};

}  // namespace qc
