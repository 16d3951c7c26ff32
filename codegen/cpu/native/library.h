// The entry points of library.cpp that an ahead-of-time package calls. library.cpp describes them.
#pragma once
#include "step.h"

QC_EXPORT bool qc_use_openmp(void* torch);
QC_EXPORT qc::Parts* qc_parts();
QC_EXPORT bool qc_run(const qc::Layer* layer, void* x, void* second, float* y, qc::i64 rows, int threads);
QC_EXPORT bool qc_convolve(const qc::Layer* layer, const float* x, float* residual, float* y, qc::i64 batch,
                           const qc::i64* sizes, int threads);
QC_EXPORT void qc_scan(const qc::Recurrence* op, float* q, float* k, float* v, float* steps, float* beta, float* y,
                       float* states, int batch, int length, int threads);
QC_EXPORT qc::i64 qc_open(const qc::Plan* plan, int rows, int kept, int sequences, int threads, qc::u8* scratch);
QC_EXPORT bool qc_advance(const qc::Session* session, const qc::Run* runs, int count, const qc::i64* tokens,
                          const qc::i64* positions, const qc::u8* real, float* logits);
