// The product whose `ProductKind` has the number QC_PRODUCT.
#include "gemm.h"
#include "guard.h"
#include "parts.h"

using namespace qc;

template <int Number> static Product product() {
  constexpr ProductKind KIND = ProductKind::numbered(Number);
  if constexpr (KIND.bits == 0) {
    return {{}, {multiply_floats<STRIP>, multiply_floats<STRIP / 2>}};
  } else {
    static_assert(!KIND.centred || Dot<KIND.bits>::BURST == CENTRED_QUADS);
    return {{multiply_codes<STRIP, KIND.bits, KIND.quads, KIND.centred, KIND.term>,
             multiply_codes<STRIP / 2, KIND.bits, KIND.quads, KIND.centred, KIND.term>},
            {},
            &RowRounder::round<span_vectors(KIND.quads)>};
  }
}

QC_EXPORT void qc_link(Parts& table) { table.products[QC_PRODUCT] = product<QC_PRODUCT>(); }
