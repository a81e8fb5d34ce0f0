// y = softmax(q k' * scale + bias + mask) v, for each head of each sequence.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/data_type.hpp"
#include "core/device.hpp"
#include "core/portable.hpp"

namespace onnxfuse {

struct Attention {
  // The heads lie side by side in each row of a matrix.
  struct Operand {
    const void* data = nullptr;   // the first head's first channel
    int64_t pitch = 0, step = 0;  // elements between rows, and between heads
  };

  // A float32 term of the scores. An axis that broadcasts has a stride of 0.
  struct Term {
    const float* data = nullptr;
    int64_t period = 1;  // sequence s reads entry s % period
    int64_t sequence_stride = 0, head_stride = 0, query_stride = 0;

    ONNXFUSE_PORTABLE const float* at(unsigned sequence, unsigned head) const {
      return data + sequence % unsigned(period) * sequence_stride + head * head_stride;
    }
  };

  DataType type = DataType::kFloat32;
  int sequences = 1, heads = 1, queries = 1, keys = 1;
  int key_channels = 1, value_channels = 1;  // of one head
  float scale = 1;
  bool zero_nan = false;  // a query whose weights are NaN gets zeros
  // Unless it is negative, queries and keys are divided by their length, or by this if it is more.
  float min_norm = -1;
  const float* head_scales = nullptr;
  Operand q, k, v;
  Term terms[2];
  // Null, or the rows of each of a sample's `groups` sequences. Then `keys` equals `queries`.
  const int32_t* tokens = nullptr;
  int groups = 1;
  void* output = nullptr;

  // Where a sequence's tokens are, in a tensor that has `length` of them for each sequence.
  struct Rows {
    const int32_t* table;
    unsigned first, last_entry;

    // An entry outside the sample stays inside it.
    ONNXFUSE_PORTABLE unsigned operator[](unsigned token) const {
      const unsigned entry = table ? unsigned(table[token]) : token;
      return first + (entry < last_entry ? entry : last_entry);
    }
  };

  ONNXFUSE_PORTABLE Rows rows_of(unsigned sequence, unsigned length) const {
    const unsigned group = sequence % unsigned(groups);
    return {tokens ? tokens + group * length : nullptr, (sequence - group) * length,
            groups * length - 1};
  }

  ONNXFUSE_PORTABLE bool is_cosine() const { return min_norm >= 0; }
  // What a query or a key is multiplied by, given the sum of its squares.
  ONNXFUSE_PORTABLE float factor_for(float squares) const {
    return is_cosine() ? 1 / fmaxf(sqrtf(squares), min_norm) : 1;
  }
  ONNXFUSE_PORTABLE float scale_of(unsigned head) const {
    return head_scales ? scale * head_scales[head] : scale;
  }

  ONNXFUSE_PORTABLE Operand result() const {
    return {output, int64_t{heads} * value_channels, value_channels};
  }
};

template <class T>
ONNXFUSE_PORTABLE T* head_of(const Attention::Operand& operand, unsigned row, unsigned head) {
  return static_cast<T*>(const_cast<void*>(operand.data)) + row * operand.pitch +
         head * operand.step;
}

const char* run_on_cpu(const Attention& attention);
const char* run_on_gpu(const Attention& attention, const Device& device, cudaStream_t stream);

}  // namespace onnxfuse
