// From a group's header to its scale and zero point, for LANES rows. Given a constant layout, every branch folds away.
#pragma once
#include "kernel.h"

namespace qc {

// A weight is `scale * (level - zero)`, or under `Zero::OFFSET` it is `scale * level - zero`.
struct Affine {
  F scale, zero;
};

struct Header {
  const u8 *group, *block;
  int lane;

  Header() = default;
  QC_INLINE Header(const Layout& layout, const u8* tile, u32 bundle, int lane)
      : group(tile + layout.header_offset(bundle)), block(tile + layout.block_offset(bundle)), lane(lane) {}

  // Of one of a bundle's spans, for the encoding's own levels.
  QC_INLINE Affine of_levels(const Layout& layout, int span) const {
    const u8* header = group + span * layout.header_bytes;
    const F implied = splat(layout.implied_zero());
    if (layout.scaling == Scaling::FLOAT) {
      const F scale = floats(layout, header, 0);
      const u8* zeros = header + TILE * size_of(layout.type);
      if (layout.zero == Zero::INTEGER) return {scale, to_float(load_bytes(zeros + lane))};
      return {scale, layout.zero == Zero::IMPLIED ? implied : floats(layout, header, 1)};
    }
    if (layout.scaling == Scaling::E4M3)
      return {load_fp8(header + lane) * FP8_UNIT * floats(layout, block, 0), implied};
    const I code = load_bytes(header + lane);
    if (layout.scaling == Scaling::E8M0) return {F(larger((code < 254 ? code : 254) << 23, I{} + (1 << 22))), implied};
    if (layout.zero == Zero::IMPLIED)
      return {to_float(code - (1 << layout.scale_bits) / 2) * floats(layout, block, 0), implied};
    const bool is_shared = layout.header_bytes == TILE;  // by the two codes
    const I scale = is_shared ? code & 15 : code, offset = is_shared ? code >> 4 : load_bytes(header + TILE + lane);
    return {to_float(scale) * floats(layout, block, 0), to_float(offset) * floats(layout, block, 1)};
  }

  // The same for the unsigned integers that meet rounded activations, less their `centre`.
  QC_INLINE Affine of_integers(const Layout& layout, int span, float centre = 0) const {
    const Affine own = of_levels(layout, span);
    if (layout.coding != Coding::TABLE)
      return {own.scale, own.zero - (layout.zero == Zero::OFFSET && centre ? centre * own.scale : splat(centre))};
    const F scale = own.scale * layout.level_unit;
    const F zero = (layout.rounds_levels ? load<F>(block + 4 * lane) : splat(layout.level_zero)) - centre;
    if (layout.zero == Zero::IMPLIED) return {scale, zero};
    return {scale, layout.zero == Zero::OFFSET ? own.zero + zero * scale : zero + own.zero / layout.level_unit};
  }

  // The zero points of a layout that `has_whole_zeros`.
  QC_INLINE I whole_zeros(const Layout& layout, int span) const {
    if (layout.zero == Zero::IMPLIED) return I{} + int(layout.implied_zero());
    return load_bytes(group + span * layout.header_bytes + TILE * size_of(layout.type) + lane);
  }

 private:
  QC_INLINE F floats(const Layout& layout, const u8* fields, int field) const {
    const u8* from = fields + (field * TILE + lane) * size_of(layout.type);
    if (layout.type == Type::F32) return load_floats<Type::F32>(from);
    return layout.type == Type::F16 ? load_floats<Type::F16>(from) : load_floats<Type::BF16>(from);
  }
};

}  // namespace qc
