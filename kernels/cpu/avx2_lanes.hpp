#pragma once

#include <immintrin.h>

#include "kernels/lanes.hpp"

namespace stepcast::kernels::cpu {

/// Lanes<8> in one register. Every element gets the same bits as there.
struct Avx2Lanes {
  static constexpr int count = 8;
  using Total = __m256;

  __m256 value;

  template <class Function>
  STEPCAST_INLINE static Avx2Lanes each(const Function& value_of_lane) {
    float values[count];
    for (int lane = 0; lane < count; ++lane) values[lane] = value_of_lane(lane);
    return {_mm256_loadu_ps(values)};
  }
  STEPCAST_INLINE static Avx2Lanes all(float each_value) { return {_mm256_set1_ps(each_value)}; }

  STEPCAST_INLINE static Avx2Lanes load(Type type, const void* base, int index) {
    switch (type) {
      case Type::fp32: return {_mm256_loadu_ps(static_cast<const float*>(base) + index)};
      case Type::fp16: return {_mm256_cvtph_ps(read_halves(base, index))};
      case Type::bf16: return {_mm256_castsi256_ps(as_high_halves(read_halves(base, index)))};
      case Type::e5m2:
        return {_mm256_cvtph_ps(
            _mm_unpacklo_epi8(_mm_setzero_si128(), _mm_loadu_si64(static_cast<const char*>(base) + index)))};
      default: return {_mm256_loadu_ps(Lanes<count>::load(Type::e4m3, base, index).at)};
    }
  }

  STEPCAST_INLINE void store(Type type, void* base, int index) const {
    switch (type) {
      case Type::fp32: return _mm256_storeu_ps(static_cast<float*>(base) + index, value);
      case Type::fp16: return write_halves(base, index, as_fp16(value));
      case Type::bf16: return write_halves(base, index, high_halves_of(bf16_bits()));
      case Type::e5m2: {
        const __m128i bytes = _mm_srli_epi16(e5m2_bits(), 8);
        return _mm_storeu_si64(static_cast<char*>(base) + index, _mm_packus_epi16(bytes, bytes));
      }
      default: return plain().store(Type::e4m3, base, index);
    }
  }

  STEPCAST_INLINE static Avx2Lanes load_halves(const void* high, const void* low, int index) {
    const __m256i remainders = _mm256_cvtepi16_epi32(read_halves(low, index));
    const __m256i highs = as_high_halves(read_halves(high, index));
    const __m256 weights = _mm256_castsi256_ps(highs);
    const __m256 wholes = _mm256_castsi256_ps(_mm256_add_epi32(highs, remainders));
    return {_mm256_blendv_ps(wholes, weights, _mm256_xor_ps(wholes, weights))};
  }

  STEPCAST_INLINE void store_halves(void* high, void* low, int index) const {
    const __m256i bits = _mm256_castps_si256(value);
    const __m256i magnitudes = _mm256_and_si256(bits, _mm256_set1_epi32(0x7fffffff));
    const __m256i would_carry = _mm256_cmpgt_epi32(magnitudes, _mm256_set1_epi32(0x7fff7fff));
    const __m256i half_unit = _mm256_andnot_si256(would_carry, _mm256_set1_epi32(0x8000));
    write_halves(high, index, high_halves_of(_mm256_add_epi32(bits, half_unit)));
    write_halves(low, index, high_halves_of(_mm256_slli_epi32(bits, 16)));
  }

  STEPCAST_INLINE Avx2Lanes rounded_to(Type type) const {
    switch (type) {
      case Type::fp16: return {_mm256_cvtph_ps(as_fp16(value))};
      case Type::bf16: return {_mm256_castsi256_ps(_mm256_and_si256(bf16_bits(), _mm256_set1_epi32(~0xffff)))};
      case Type::e5m2: return {_mm256_cvtph_ps(_mm_and_si128(e5m2_bits(), _mm_set1_epi16(~0xff)))};
      case Type::e4m3: return {_mm256_loadu_ps(plain().rounded_to(Type::e4m3).at)};
      default: return *this;
    }
  }
  STEPCAST_INLINE Avx2Lanes root() const { return {_mm256_sqrt_ps(value)}; }
  STEPCAST_INLINE Avx2Lanes operator+(const Avx2Lanes& other) const { return {value + other.value}; }
  STEPCAST_INLINE Avx2Lanes operator*(const Avx2Lanes& other) const { return {value * other.value}; }
  STEPCAST_INLINE Avx2Lanes operator/(const Avx2Lanes& other) const { return {value / other.value}; }
  STEPCAST_INLINE Avx2Lanes operator*(float factor) const { return {value * factor}; }

  STEPCAST_INLINE void add_squares_to(Total& total) const { total += value * value; }
  STEPCAST_INLINE void keep_largest_in(Total& total) const {
    total = _mm256_max_ps(_mm256_andnot_ps(_mm256_set1_ps(-0.0F), value), total);
  }
  STEPCAST_INLINE static float sum_of(Total total) {
    return (total[0] + total[1]) + (total[2] + total[3]) + ((total[4] + total[5]) + (total[6] + total[7]));
  }
  STEPCAST_INLINE static float largest_of(Total total) {
    float largest = 0;
    Avx2Lanes{total}.plain().keep_largest_in(largest);
    return largest;
  }

 private:
  STEPCAST_INLINE Lanes<count> plain() const {
    Lanes<count> lanes;
    _mm256_storeu_ps(lanes.at, value);
    return lanes;
  }
  STEPCAST_INLINE static __m128i read_halves(const void* base, int index) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(static_cast<const std::uint16_t*>(base) + index));
  }
  STEPCAST_INLINE static void write_halves(void* base, int index, __m128i halves) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(static_cast<std::uint16_t*>(base) + index), halves);
  }
  STEPCAST_INLINE static __m256i as_high_halves(__m128i halves) {
    return _mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
  }
  STEPCAST_INLINE static __m128i high_halves_of(__m256i words) {
    const __m256i halves = _mm256_srli_epi32(words, 16);
    return _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
  }
  STEPCAST_INLINE static __m128i as_fp16(__m256 values) { return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
  /// The bf16 of each value, in the high half of its word.
  STEPCAST_INLINE __m256i bf16_bits() const {
    const __m256i bits = _mm256_castps_si256(value);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i nearest = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
    const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(value, value, _CMP_UNORD_Q));
    return _mm256_blendv_epi8(nearest, _mm256_set1_epi32(0x7fff0000), is_nan);
  }
  /// The e5m2 of each value, in the high byte of its half.
  STEPCAST_INLINE __m128i e5m2_bits() const {
    const __m256 power = _mm256_and_ps(value, _mm256_castsi256_ps(_mm256_set1_epi32(~0x7fffff)));
    return as_fp16(value + power * 0.125F);
  }
};

}  // namespace stepcast::kernels::cpu
