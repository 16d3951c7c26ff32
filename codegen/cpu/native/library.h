// The entry points of library.cpp that an ahead-of-time package calls. library.cpp describes them.
#pragma once
#include "step.h"

QC_EXPORT bool qc_use_openmp(void* torch);
QC_EXPORT bool qc_run(const qc::Layer* layer, void* x, void* second, float* y, qc::i64 rows, int threads);
QC_EXPORT bool qc_convolve(const qc::Layer* layer, const float* x, float* residual, float* y, qc::i64 batch,
                           const qc::i64* sizes, int threads);
QC_EXPORT void qc_scan(const qc::Recurrence* op, float* q, float* k, float* v, float* steps, float* beta, float* y,
                       float* states, int batch, int length, int threads);
QC_EXPORT qc::i64 qc_open(const qc::Plan* plan, int batch, int count, int threads, qc::u8* scratch);
QC_EXPORT bool qc_advance(qc::Session* session, qc::u8* cache, int pages, int length, int count, qc::Integers tokens,
                          qc::Integers positions, qc::Integers mask, float* logits);
