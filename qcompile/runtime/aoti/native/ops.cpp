// The ops of graphs.py, in the form that AOTInductor calls: C functions over torch's stable interface.
//
// Each op checks its tensors and calls the CPU runtime's library. That library and the kernels are the very binaries
// that run in process, and are not even mapped unless the processor has their instructions. This file and Inductor's
// own code are built for any processor of the architecture.
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <torch/csrc/stable/c/shim.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "library.h"

using namespace qc;

namespace {

// What contents.h is made of. `Image` in image.py describes them.
template <class T> using List = std::initializer_list<T>;
struct Pointer {
  i64 at, to;
};

#include "contents.h"

constexpr i64 HUGE_PAGE = 2 << 20;
thread_local char last_error[600];

template <class... Values> [[noreturn]] void fail(const char* format, Values... values) {
  snprintf(last_error, sizeof last_error, format, values...);
  throw std::runtime_error(last_error);
}

void check(bool holds, const char* message) {
  if (!holds) fail("%s", message);
}

void call(AOTITorchError status) {
  check(status == AOTI_TORCH_SUCCESS, "A call to libtorch failed. Memory may be short.");
}

// The files that were unpacked beside this one. They are opened as it is loaded, since their folder may not outlast it.
struct Files {
  int image = -1;
  void* library = nullptr;
  std::vector<void*> kernels, parts;
  std::string problem;

  Files() {
    if (!processor_suffices()) return;
    Dl_info self;
    dladdr(&IMAGE_BYTES, &self);
    const std::string folder(self.dli_fname, strrchr(self.dli_fname, '/') + 1);
    const auto load = [&](const char* name) {
      void* handle = dlopen((folder + name).c_str(), RTLD_NOW);
      if (!handle) problem = dlerror();
      return handle;
    };
    library = load(LIBRARY_FILE);
    for (const char* name : KERNEL_FILES) kernels.push_back(load(name));
    for (const char* name : PART_FILES) parts.push_back(load(name));
    struct stat status;
    image = open((folder + IMAGE_FILE).c_str(), O_RDONLY | O_CLOEXEC);
    if (fstat(image, &status) || status.st_size != IMAGE_BYTES)
      problem = folder + IMAGE_FILE + " is missing or cut short";
  }

  ~Files() {
    kernels.insert(kernels.end(), parts.begin(), parts.end());
    kernels.push_back(library);
    for (void* handle : kernels)
      if (handle) dlclose(handle);
    close(image);
  }
} files;

template <class T> T* symbol(void* handle, const char* name) {
  void* found = dlsym(handle, name);
  if (!found) fail("The package cannot find %s. Export it again.", name);
  return reinterpret_cast<T*>(found);
}

void check_processor() {
  if (!processor_suffices())
    fail("This package was built for %s instructions, which this processor lacks. Export it again with "
         "QCOMPILE_CPU_ISA=%s or lower, or on this machine.", ISA, *LESSER_ISAS.begin());
  const char* limit = getenv("QCOMPILE_CPU_ISA");
  for (const char* lesser : LESSER_ISAS)
    if (limit && !strcmp(limit, lesser))
      fail("This package was built for %s instructions, but QCOMPILE_CPU_ISA allows only %s. Unset it, or export the "
           "package again with it set.", ISA, lesser);
}

struct Mapping {
  u8* start;
  i64 bytes;

  Mapping(i64 bytes, int file) : bytes(bytes) {
    const int access = file < 0 ? PROT_READ | PROT_WRITE : PROT_READ;
    start = static_cast<u8*>(mmap(nullptr, bytes, access, MAP_PRIVATE | (file < 0 ? MAP_ANONYMOUS : 0), file, 0));
    if (start == MAP_FAILED) fail("The package's weights need %.2f GB of memory, which cannot be had.", bytes / 1e9);
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(start, bytes); }
};

// The image in memory, with its pointers filled in. Weights go on huge pages, as they do in process.
class Model {
 public:
#define QC_ENTRY_POINT(name) decltype(::name)* const name = symbol<decltype(::name)>(files.library, #name)
  QC_ENTRY_POINT(qc_use_openmp);
  QC_ENTRY_POINT(qc_parts);
  QC_ENTRY_POINT(qc_run);
  QC_ENTRY_POINT(qc_convolve);
  QC_ENTRY_POINT(qc_scan);
  QC_ENTRY_POINT(qc_open);
  QC_ENTRY_POINT(qc_advance);

  Model() {
    madvise(memory_.start, memory_.bytes, MADV_HUGEPAGE);
    for (i64 done = 0, count; done < RESIDENT_BYTES; done += count) {
      count = pread(files.image, resident_ + done, RESIDENT_BYTES - done, done);
      check(count > 0, "The package's weights cannot be read. Load it again.");
    }
    for (const Pointer& pointer : DATA_POINTERS) *at<void*>(pointer.at) = at<void>(pointer.to);
    for (const Pointer& pointer : KERNEL_POINTERS)
      *at<void*>(pointer.at) = symbol<void>(files.kernels[pointer.to], KERNEL_SYMBOLS.begin()[pointer.to]);
    for (void* part : files.parts) symbol<void(Parts&)>(part, "qc_link")(*qc_parts());

    Dl_info torch;
    dladdr(reinterpret_cast<void*>(&torch_get_num_threads), &torch);
    const std::unique_ptr<void, int (*)(void*)> handle(dlopen(torch.dli_fname, RTLD_LAZY | RTLD_NOLOAD), dlclose);
    if (!qc_use_openmp(handle.get())) {  // the library's own threads never end, so it must never be unloaded
      Dl_info library;
      dladdr(reinterpret_cast<void*>(qc_run), &library);
      dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
      return;
    }

    // As in qcompile/system/openmp.py: a forked child would wait for ever for its parent's threads.
    static const auto end_threads = symbol<int(int)>(handle.get(), "omp_pause_resource_all");
    constexpr int PAUSE_SOFT = 1;
    [[maybe_unused]] static const int once = pthread_atfork([] { end_threads(PAUSE_SOFT); }, nullptr, nullptr);
  }

  template <class T> T* at(i64 offset) const {
    return reinterpret_cast<T*>((offset < RESIDENT_BYTES ? resident_ : file_.start) + offset);
  }

 private:
  Mapping file_{IMAGE_BYTES, files.image}, memory_{RESIDENT_BYTES + HUGE_PAGE, -1};
  u8* resident_ = memory_.start + -reinterpret_cast<u64>(memory_.start) % HUGE_PAGE;
};

std::mutex model_lock;
std::shared_ptr<const Model> shared_model;

std::shared_ptr<const Model> open_model() {
  const std::lock_guard<std::mutex> lock(model_lock);
  if (!shared_model) {
    check_processor();
    if (!files.problem.empty()) fail("The package cannot be loaded: %s.", files.problem.c_str());
    shared_model = std::make_shared<const Model>();
  }
  return shared_model;
}

int thread_count() {
  uint32_t count;
  call(torch_get_num_threads(&count));
  return count;
}

// A view of a tensor that the caller keeps alive.
struct Tensor {
  void* data;
  int64_t rank, count, *sizes, *strides;
  int32_t dtype, device;
  bool contiguous;

  explicit Tensor(AtenTensorHandle handle) {
    call(aoti_torch_get_data_ptr(handle, &data));
    call(aoti_torch_get_dim(handle, &rank));
    call(aoti_torch_get_numel(handle, &count));
    call(aoti_torch_get_sizes(handle, &sizes));
    call(aoti_torch_get_strides(handle, &strides));
    call(aoti_torch_get_dtype(handle, &dtype));
    call(aoti_torch_get_device_type(handle, &device));
    call(aoti_torch_is_contiguous(handle, &contiguous));
  }

  bool is(int32_t wanted) const { return dtype == wanted && device == aoti_torch_device_type_cpu(); }
  bool has_rows_of(i64 width) const {
    return is(aoti_torch_dtype_float32()) && contiguous && rank && sizes[rank - 1] == width;
  }
  bool holds_indices() const { return is(aoti_torch_dtype_int64()) && contiguous; }
  std::vector<int64_t> shape() const { return {sizes, sizes + rank}; }
  template <class T> T* as() const { return static_cast<T*>(data); }

  // An int64 matrix, row after row.
  template <class T, class Through = T> std::vector<T> flat() const {
    std::vector<T> values(count);
    for (i64 i = 0; i < count; i++) values[i] = Through(as<i64>()[i / sizes[1] * strides[0] + i % sizes[1] * strides[1]]);
    return values;
  }
};

using Owned = std::unique_ptr<AtenTensorOpaque, AOTITorchError (*)(AtenTensorHandle)>;

Owned empty(const std::vector<int64_t>& sizes, int32_t dtype) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t axis = sizes.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * max<int64_t>(sizes[axis], 1);
  AtenTensorHandle handle;
  call(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype, aoti_torch_device_type_cpu(), 0,
                                &handle));
  return {handle, aoti_torch_delete_tensor_object};
}

}  // namespace

// A contiguous copy of an input, which must have the type and the shape of `like`.
QC_EXPORT AOTITorchError aoti_torch_cpu_packaged_input(AtenTensorHandle input, AtenTensorHandle like, int64_t number,
                                                       AtenTensorHandle* output) {
  const Tensor x(input), wanted(like);
  if (!x.is(wanted.dtype) || x.shape() != wanted.shape())
    fail("Input %d has the wrong type, shape or device. Pass what signature.inputs in package.json lists.",
         int(number));
  Owned result = empty(x.shape(), x.dtype);
  call(aoti_torch_copy_(result.get(), input, false));
  *output = result.release();
  return AOTI_TORCH_SUCCESS;
}

// Runs the `Layer` at `offset` in the image. `second` is its residual, or its choice of experts.
QC_EXPORT AOTITorchError aoti_torch_cpu_packaged_layer(AtenTensorHandle input, AtenTensorHandle* second, int64_t offset,
                                                       int64_t width, AtenTensorHandle* output) {
  const auto model = open_model();
  const Layer* layer = model->at<Layer>(offset);
  const Layout& layout = layer->kernel->layout;
  const bool is_embedding = layer->kernel->expand && !layer->kernel->finish;
  const Tensor x(input), other(second ? *second : input);
  check(is_embedding ? x.holds_indices() : x.has_rows_of(layout.columns),
        "A layer's input has the wrong type or width. Pass contiguous inputs like those that it was compiled for.");
  std::vector<int64_t> sizes = layer->experts ? other.shape() : x.shape();
  if (!layer->experts && !is_embedding) sizes.pop_back();
  sizes.push_back(width);
  Owned result = empty(sizes, aoti_torch_dtype_float32());
  const Tensor y(result.get());
  const i64 rows = y.count / width;
  check(layer->experts ? other.holds_indices() && x.count * layer->fan == rows * layout.columns
                       : !second || (other.has_rows_of(width) && other.count == y.count),
        "The inputs' sizes do not agree with each other.");

  if (!model->qc_run(layer, x.data, second ? other.data : nullptr, y.as<float>(), rows, thread_count())) {
    check(is_embedding, "A kernel could not allocate its workspace. Pass smaller inputs.");
    fail("An index is outside an embedding table of %d rows. Check the token ids, and that the input is no longer "
         "than the model's context.", layout.rows);
  }
  *output = result.release();
  return AOTI_TORCH_SUCCESS;
}

// Runs the `Layer` at `offset`, which is a convolution, to give a result of the shape of `like`.
QC_EXPORT AOTITorchError aoti_torch_cpu_packaged_convolution(AtenTensorHandle input, AtenTensorHandle* residual,
                                                             AtenTensorHandle like, int64_t offset,
                                                             AtenTensorHandle* output) {
  const auto model = open_model();
  const Layer* layer = model->at<Layer>(offset);
  const Patches& patches = layer->kernel->patches;
  const Tensor x(input), added(residual ? *residual : like);
  check(x.has_rows_of(patches.channels) && x.rank > patches.axes, "A convolution's input has the wrong type or shape.");
  std::vector<int64_t> shape = x.shape();
  i64 batch = 1, sizes[3] = {1, 1, 1};
  for (int axis = 0, own = 4 - x.rank; axis < x.rank - 1; axis++, own++) {
    if (own < 3 - patches.axes) batch *= shape[axis];
    else sizes[own] = shape[axis], shape[axis] = patches.positions(own, shape[axis]);
  }
  shape.back() = layer->outputs();
  check(added.has_rows_of(shape.back()) && added.shape() == shape,
        "A convolution's input is smaller than its kernel, or the inputs' sizes do not agree with each other.");
  Owned result = empty(shape, aoti_torch_dtype_float32());
  check(model->qc_convolve(layer, x.as<float>(), residual ? added.as<float>() : nullptr,
                           Tensor(result.get()).as<float>(), batch, sizes, thread_count()),
        "A kernel could not allocate its workspace. Pass smaller inputs.");
  *output = result.release();
  return AOTI_TORCH_SUCCESS;
}

// Runs the `Plan` at `offset`. The cache is [batch, pages, bytes]. A sequence's part holds its recurrences' states, a ring
// of pages for its windows, and its other pages. The last line of all holds the length.
QC_EXPORT AOTITorchError aoti_torch_cpu_packaged_step(AtenTensorHandle input_ids, AtenTensorHandle attention_mask,
                                                      AtenTensorHandle position_ids, AtenTensorHandle cache_tensor,
                                                      int64_t offset, int64_t vocabulary, AtenTensorHandle* output) {
  const auto model = open_model();
  const Tensor tokens(input_ids), mask(attention_mask), positions(position_ids), cache(cache_tensor);
  for (const Tensor* x : {&tokens, &mask, &positions})
    check(x->is(aoti_torch_dtype_int64()) && x->rank == 2 && x->count && x->shape() == tokens.shape(),
          "input_ids, attention_mask and position_ids must be int64 [batch, length] on the CPU, and not empty.");
  const Plan* plan = model->at<Plan>(offset);
  const i64 batch = tokens.sizes[0], count = tokens.sizes[1];
  const i64 page_bytes = plan->page_bytes + plan->window_bytes + LINE;
  if (!cache.is(aoti_torch_dtype_uint8()) || !cache.contiguous || cache.rank != 3 || !cache.count ||
      cache.sizes[0] != batch || cache.sizes[2] != page_bytes || reinterpret_cast<u64>(cache.data) % LINE)
    fail("The cache must be a contiguous uint8 tensor [%lld, pages, %lld] on the CPU, zeroed at first.", batch,
         page_bytes);
  const i64 pages = max<i64>(0, cache.sizes[1] - ceil_div(plan->state_bytes, page_bytes));
  int& length = *reinterpret_cast<int*>(cache.as<u8>() + cache.count - LINE);
  if (length < 0 || length + count > pages * BLOCK)
    fail("The cache holds only %lld tokens. Start again with a zeroed one that has more pages.", pages * BLOCK);

  const i64 used = ceil_div(length + count, BLOCK), ring = min<i64>(pages, plan->ring_pages);
  std::vector<u8*> tables(2 * batch * used);
  std::vector<Run> runs;
  for (i64 sequence = 0; sequence < batch; sequence++) {
    u8 *states = cache.as<u8>() + sequence * cache.sizes[1] * page_bytes, **table = &tables[2 * sequence * used];
    for (i64 page = 0; page < used; page++) {
      table[page] = states + plan->state_bytes + ring * plan->window_bytes + page * plan->page_bytes;
      table[used + page] = states + plan->state_bytes + page % ring * plan->window_bytes;
    }
    runs.push_back({table, table + used, states, nullptr, 0, length, count, 1});
  }

  const int rows = min<i64>(tokens.count, CHUNK_ROWS), threads = thread_count();
  const Owned memory = empty({model->qc_open(plan, rows, batch, batch, threads, nullptr)}, aoti_torch_dtype_uint8());
  const Tensor scratch(memory.get());
  model->qc_open(plan, rows, batch, batch, threads, scratch.as<u8>());
  Owned logits = empty({batch, vocabulary}, aoti_torch_dtype_float32());
  if (!model->qc_advance(scratch.as<Session>(), runs.data(), batch, tokens.flat<i64>().data(),
                         positions.flat<i64>().data(), mask.flat<u8, bool>().data(), Tensor(logits.get()).as<float>()))
    fail("A token or a position is out of range. Use tokens from 0 to %lld, and positions from 0 to %lld.",
         plan->embedding_rows - 1, plan->end_position - 1);
  length += count;
  *output = logits.release();
  return AOTI_TORCH_SUCCESS;
}

// `qcompile::scan`, whose shapes the verifier checked before the graph was traced.
QC_EXPORT AOTITorchError aoti_torch_cpu_packaged_scan(AtenTensorHandle queries, AtenTensorHandle keys,
                                                      AtenTensorHandle values, AtenTensorHandle step_sizes,
                                                      AtenTensorHandle decay_rates, AtenTensorHandle* strengths,
                                                      AtenTensorHandle* output) {
  const auto model = open_model();
  const Tensor q(queries), k(keys), v(values), steps(step_sizes), rates(decay_rates);
  const Tensor beta(strengths ? *strengths : values);
  for (const Tensor* x : {&q, &k, &v, &steps, &rates, &beta})
    check(x->is(aoti_torch_dtype_float32()) && x->contiguous, "A scan takes contiguous float32 tensors.");
  const int batch = v.sizes[0], heads = v.sizes[2], depth = k.sizes[3], width = v.sizes[3];
  const Recurrence op = {heads, int(k.sizes[2]), depth, width, int(steps.sizes[3]), int(steps.sizes[4]),
                         int(rates.sizes[1]), int(rates.sizes[2]), 0, rates.as<float>(), nullptr};
  const Owned states = empty({batch, heads, depth, width}, v.dtype);
  call(aoti_torch_zero_(states.get()));
  Owned result = empty(v.shape(), v.dtype);
  model->qc_scan(&op, q.as<float>(), k.as<float>(), v.as<float>(), steps.as<float>(),
                 strengths ? beta.as<float>() : nullptr, Tensor(result.get()).as<float>(),
                 Tensor(states.get()).as<float>(), batch, v.sizes[1], thread_count());
  *output = result.release();
  return AOTI_TORCH_SUCCESS;
}

// `ops.grouped_mm`, on libtorch's own product.
QC_EXPORT AOTITorchError aoti_torch_cpu_packaged_grouped_mm(AtenTensorHandle input, AtenTensorHandle matrices,
                                                            AtenTensorHandle group_ends, AtenTensorHandle* output) {
  const Tensor x(input), weights(matrices), ends(group_ends);
  Owned result = empty({x.sizes[0], weights.sizes[2]}, x.dtype);
  const Tensor y(result.get());
  call(aoti_torch_zero_(result.get()));
  const auto matrix = [](AtenTensorHandle of, i64 rows, i64 columns, const int64_t* strides, i64 offset) {
    const int64_t sizes[] = {rows, columns};
    AtenTensorHandle view;
    call(aoti_torch__reinterpret_tensor(of, 2, sizes, strides, offset, &view));
    return Owned(view, aoti_torch_delete_tensor_object);
  };
  for (i64 expert = 0, start = 0, end; expert < ends.count; expert++, start = end) {
    end = ends.as<i64>()[expert * ends.strides[0]];
    check(start <= end && end <= x.sizes[0] && expert < weights.sizes[0],
          "The experts' groups of rows are out of order.");
    if (start == end) continue;
    const Owned rows = matrix(input, end - start, x.sizes[1], x.strides, start * x.strides[0]);
    const Owned weight = matrix(matrices, x.sizes[1], y.sizes[1], weights.strides + 1, expert * weights.strides[0]);
    const Owned out = matrix(result.get(), end - start, y.sizes[1], y.strides, start * y.strides[0]);
    call(aoti_torch_mm_out(out.get(), rows.get(), weight.get()));
  }
  *output = result.release();
  return AOTI_TORCH_SUCCESS;
}

// Checks the processor and reads the weights, as the first op otherwise would. False if that failed.
QC_EXPORT bool qcompile_open() {
  try {
    check_processor();
    return open_model() != nullptr;
  } catch (const std::runtime_error&) {
    return false;
  }
}

// Frees the weights, since Inductor's code never leaves a process. An op that runs later reads them again.
QC_EXPORT void qcompile_close() {
  const std::lock_guard<std::mutex> lock(model_lock);
  shared_model.reset();
}

// Gives this thread's last error message, and forgets it. Not every torch passes on an exception's text.
QC_EXPORT void qcompile_take_error(char* message, size_t size) {
  snprintf(message, size, "%s", last_error);
  last_error[0] = 0;
}
