// Runs a planned step: a list of instructions over buffers that hold one row for each new token.
//
// Rows lie position by position, so the last position's are the last `batch`. Nothing after the last op that has a
// state matters for any other position, so from there on, in the *tail*, only those rows are computed.
#pragma once
#include "attention.h"
#include "experts.h"

namespace qc {

// These mirror qcompile/runtime/cpu/instructions.py, which describes them.
enum class Code : int {
  LINEAR, EXPERTS, ATTEND, APPEND, EMBED, LOOK_UP, COPY, TRANSFORM, ROPE, SOFTMAX, TOP_K,
  ACTIVATE, ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, TANH, SIGMOID,
};

enum class Index : int { MASK, POSITION, SLOT };

struct Operand {
  int buffer, offset, step;
};

struct Instruction {
  Code code;
  int count, width;
  Operand out, in[3];
  Activation activation;
  Index index;
  float scalar;
  const int* runs;
  Layer layer;
  Heads heads;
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
};

// A plan with its scratch memory, for one batch size. `qc_open` makes it, and `qc_advance` points it at a cache.
struct Session {
  Plan plan;
  Buffer* buffers;  // the plan's, with memory for the activations
  Cache cache;
  Workspace workspace;
  int* finished;               // see `Attention::run`
  int threads, chunk, length;  // `chunk` positions run at a time, and `length` slots of the cache are in use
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
      } else if (next->code == Code::ATTEND) {
        const Queries queries = {matrix(next->in[0]), matrix(next->out), next->in[0].step, slot(), count_ - skipped_,
                                 session_.padded};
        Attention(next->heads, session_.cache, common_, own_).run(team_, queries, session_.finished);
        next++;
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

  void route(const Instruction& op, int rows) {
    const Matrix x = matrix(op.in[0]), chosen = matrix(op.in[1]), y = matrix(op.out);
    const auto routes = [&](int choice) {
      const int row = choice / op.count, i = choice % op.count;
      return Route{i64(chosen[row][i]), row * x.stride + i * op.in[0].step, row * y.stride + i * op.out.step};
    };
    run_experts(op.layer, team_, rows * op.count, routes, x.data, y.data, common_, own_);
  }

  void run_row(const Instruction& op, int row) const {
    const int sequence = row % session_.cache.batch, position = row / session_.cache.batch;
    float* out = matrix(op.out)[row];
    const float *a = matrix(op.in[0])[row], *b = matrix(op.in[1])[row], *c = matrix(op.in[2])[row];
    if (op.code == Code::EMBED) return embed(op.layer, tokens_.at(sequence, first_ + skipped_ + position), out);
    if (op.code == Code::LOOK_UP) {
      __builtin_memcpy(out, matrix(op.in[0])[table_row(op.index, sequence, position)], op.width * sizeof(float));
    } else if (op.code == Code::COPY) {
      for (const int* run = op.runs; run < op.runs + 3 * op.count; run += 3)
        __builtin_memcpy(out + run[0], a + run[1], run[2] * sizeof(float));
    } else {
      for (int i = 0; i < op.count; i++) {
        if (op.code == Code::APPEND) session_.cache.append(op.heads, sequence, i, slot() + position, a, b);
        else if (op.code == Code::TRANSFORM) transform(op.layer, a, reinterpret_cast<float*>(own_), out);
        else if (op.code == Code::ROPE) rope(a, b, c, op.width / 2, out);
        else if (op.code == Code::SOFTMAX) softmax(a, op.width, out);
        else if (op.code == Code::TOP_K) top_k(a, int(op.scalar), op.width / 2, out);
        else pointwise(op, a, b, c ? *c : op.scalar, out);
        out += op.out.step, a += op.in[0].step, b += op.in[1].step, c += op.in[2].step;
      }
    }
  }

  static void rope(const float* x, const float* cos, const float* sin, int half, float* y) {
    each_vector(half, [&](int i, int count) {
      const auto at = [&](const float* row) { return load_some(row + i, count); };
      store_some(y + i, at(x) * at(cos) - at(x + half) * at(sin), count);
      store_some(y + half + i, at(x + half) * at(cos + half) + at(x) * at(sin + half), count);
    });
  }

  static void pointwise(const Instruction& op, const float* a, const float* b, float scalar, float* y) {
    for (int i = 0; i < op.width; i += LANES) {
      const F x = load_some(a + i, op.width - i), other = b ? load_some(b + i, op.width - i) : splat(scalar);
      store_some(y + i, apply(op, x, other), op.width - i);
    }
  }

  static QC_INLINE F apply(const Instruction& op, F x, F other) {
    switch (op.code) {
      case Code::ADD: return x + other;
      case Code::SUBTRACT: return x - other;
      case Code::MULTIPLY: return x * other;
      case Code::DIVIDE: return x / other;
      case Code::MAXIMUM: return x < other ? other : x;
      case Code::MINIMUM: return x > other ? other : x;
      case Code::TANH: return tanh(x);
      case Code::SIGMOID: return sigmoid(x);
      default: return activate(op.activation, x);
    }
  }
};

}  // namespace qc
