// Runs a planned step: a list of instructions over buffers that hold one row for each new token.
//
// Rows lie position by position, so the last position's are the last `batch`. Nothing after the last op that has a
// state matters for any other position, so from there on, in the *tail*, only those rows are computed.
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
  CacheLayout cache;
  i64 embedding_rows, vocabulary, first_position, end_position;
  FixedKeys cross;
};

// A plan with its scratch memory, for one batch size. `qc_open` makes it, and `qc_advance` points it at a cache.
struct Session {
  Plan plan;
  Buffer* buffers;  // the plan's, with memory for the activations
  Cache cache;
  Workspace workspace;
  int* finished;               // see `Attention::run`
  int threads, chunk, length;  // `chunk` positions run at a time, and `length` slots of the cache are in use
  int end;                     // the length once this call is done
  bool padded, looks_up_slots;
};

// A view of an int64 tensor [batch][positions].
struct Integers {
  const i64* data;
  i64 sequence_stride, position_stride;

  i64 at(i64 sequence, i64 position) const { return data[sequence * sequence_stride + position * position_stride]; }
};

class Chunk {
 public:
  // Positions [first, first + count) of a call's tokens, on one thread of a team.
  Chunk(const Session& session, Integers tokens, Integers positions, int first, int count, Team& team)
      : session_(session), tokens_(tokens), positions_(positions), first_(first), count_(count), team_(team),
        common_(session.workspace.common()), own_(session.workspace.own(team)) {}

  void run(bool with_tail) {
    const Instruction *next = session_.plan.instructions, *tail = next + session_.plan.tail;
    const Instruction *end = with_tail ? next + session_.plan.instruction_count : tail, *warmed = next;
    while (next < end) {
      skipped_ = next < tail ? 0 : count_ - 1;
      const int rows = (count_ - skipped_) * session_.cache.batch;
      if (next->code == Code::LINEAR) {
        Linear linear(next->layer, rows, common_, own_);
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
      } else {  // a token's own row goes through all the instructions that need no other, with no barrier between
        const Instruction* first = next;
        while (next < end && next->code > Code::ATTEND) next++;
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

 private:
  const Session& session_;
  Integers tokens_, positions_;
  int first_, count_, skipped_ = 0;
  Team& team_;
  u8 *common_, *own_;

  int slot() const { return session_.length + first_ + skipped_; }

  Matrix matrix(Operand operand) const {
    if (operand.buffer < 0) return {};
    const Buffer& buffer = session_.buffers[operand.buffer];
    return {buffer.rows[buffer.tall ? skipped_ * session_.cache.batch : 0] + operand.offset, buffer.rows.stride};
  }

  i64 table_row(Index index, int sequence, int position) const {
    if (index == Index::MASK) return session_.cache.real[i64(sequence) * session_.cache.capacity + slot() + position];
    const i64 value = index == Index::SLOT ? slot() + position : positions_.at(sequence, first_ + skipped_ + position);
    return value - session_.plan.first_position;
  }

  void attend(const Instruction& op) {
    const auto by_head = [&](Operand operand) {
      const Matrix rows = matrix(operand);
      return Floats{rows.data, rows.stride, operand.step, rows.stride * session_.cache.batch};
    };
    const bool causal = op.code == Code::ATTEND;
    const FixedKeys& cross = session_.plan.cross;
    const Cache cache = causal ? session_.cache : cross.cache();
    const Queries queries = {by_head(op.in[0]), by_head(op.out), causal ? slot() : cross.length - 1, count_ - skipped_,
                             causal ? session_.padded : cross.padded, causal, by_head(op.in[1])};
    Attention(op.heads, cache, common_, own_).run(team_, queries, session_.finished);
  }

  void choose_keys(const Instruction& op, int rows) {
    const Matrix q = matrix(op.in[0]), weights = matrix(op.in[1]), choices = matrix(op.out);
    const int batch = session_.cache.batch;
    Indexer(op.heads, op.width - 1, session_.cache, common_, own_).run(team_, rows, session_.end, [&](int row) {
      return Indexer::Query{{q[row], op.in[0].step}, weights[row], choices[row], row % batch, slot() + row / batch};
    });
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
    const Cache& cache = session_.cache;
    const auto by_token = [&](Operand operand) {
      const Matrix rows = matrix(operand);
      return ByToken{rows.data, rows.stride, rows.stride * cache.batch};
    };
    const Advance advance = {cache.state(op.recurrence.offset), cache.batch, count_};
    const ByToken first = by_token(op.in[0]), y = by_token(op.out);
    if (op.code == Code::CONVOLVE) return convolve(op.recurrence, advance, first, y, team_);
    const ScanOperands operands = {first, by_token(op.in[1]), by_token(op.in[2]), by_token(op.in[3]),
                                   by_token(op.in[4]), y};
    Scan(op.recurrence, advance, operands).run(team_);
  }

  void run_row(const Instruction& op, int row) const {
    const int sequence = row % session_.cache.batch, position = row / session_.cache.batch;
    float* out = matrix(op.out)[row];
    const float *a = matrix(op.in[0])[row], *b = matrix(op.in[1])[row], *c = matrix(op.in[2])[row];
    if (op.code == Code::TOKEN) {
      *out = tokens_.at(sequence, first_ + skipped_ + position);
    } else if (op.code == Code::LOOK_UP) {
      __builtin_memcpy(out, matrix(op.in[0])[table_row(op.index, sequence, position)], op.width * sizeof(float));
    } else if (op.code == Code::COPY) {
      for (const int* run = op.runs; run < op.runs + 3 * op.count; run += 3) copy(a + run[1], run[2], out + run[0]);
    } else {
      for (int i = 0; i < op.count; i++) {
        if (op.code == Code::APPEND) session_.cache.append(op.heads, sequence, i, slot() + position, a, b);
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
      case Code::SCATTER: return scatter(op.function, a, op.width, b, c, op.size, out);
      default:
        pointwise(op.function, {a, op.in[0].stride}, {b, op.in[1].stride}, {c, op.in[2].stride}, op.width, out);
    }
  }
};

}  // namespace qc
