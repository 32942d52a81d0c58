#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

// Shared code is always inlined: that turns the types of a specialised kernel into constants, and keeps the linker
// from giving a copy compiled for AVX2 to a processor without it.
#ifdef __CUDACC__
#define STEPCAST_INLINE __host__ __device__ __forceinline__
#else
#define STEPCAST_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define STEPCAST_UNROLL _Pragma("unroll")
#define STEPCAST_KEEP_LOOP _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define STEPCAST_UNROLL
#define STEPCAST_KEEP_LOOP
#else
#define STEPCAST_UNROLL _Pragma("GCC unroll 8")
#define STEPCAST_KEEP_LOOP
#endif

namespace stepcast::kernels {

/// How a number is stored. A `remainder` is the low half of an fp32 whose high half is a bf16 elsewhere.
enum class Type : std::uint8_t { fp32, fp16, bf16, e4m3, e5m2, remainder };

STEPCAST_INLINE constexpr int bytes_of(Type type) {
  return type == Type::fp32 ? 4 : type == Type::e4m3 || type == Type::e5m2 ? 1 : 2;
}

inline constexpr float largest_e4m3 = 448;

STEPCAST_INLINE std::uint32_t bits_of(float value) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

STEPCAST_INLINE float float_of(std::uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

STEPCAST_INLINE bool is_finite(float value) { return (bits_of(value) & 0x7f800000) != 0x7f800000; }

/// Drops the lowest `count` bits, to nearest with ties to even.
STEPCAST_INLINE std::uint32_t round_off(std::uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

STEPCAST_INLINE std::uint16_t to_fp16(float value) {
#ifdef __CUDA_ARCH__
  std::uint16_t half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
#else
  const std::uint32_t sign = bits_of(value) >> 16 & 0x8000;
  const std::uint32_t size = bits_of(value) & 0x7fffffff;
  if (size > 0x7f800000) return sign | 0x7e00;
  if (size >= bits_of(65520.0F)) return sign | 0x7c00;
  // Floats near 0.5 lie 2^-24 apart, as fp16's subnormals do, so the addition does the rounding.
  if (size < bits_of(0x1p-14F)) return sign | (bits_of(float_of(size) + 0.5F) - bits_of(0.5F));
  return sign | round_off(size - ((127U - 15) << 23), 13);
#endif
}

STEPCAST_INLINE float from_fp16(std::uint16_t half) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
#else
  const std::uint32_t sign = (half & 0x8000U) << 16;
  const std::uint32_t size = half & 0x7fffU;
  if (size >= 0x7c00) return float_of(sign | 0x7f800000 | size << 13);
  if (size < 0x400) return float_of(sign | bits_of(static_cast<float>(size) * 0x1p-24F));
  return float_of(sign | ((size << 13) + ((127U - 15) << 23)));
#endif
}

STEPCAST_INLINE std::uint16_t to_bf16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  std::uint16_t half;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
#else
  return (bits_of(value) & 0x7fffffff) > 0x7f800000 ? 0x7fff : round_off(bits_of(value), 16);
#endif
}

STEPCAST_INLINE float from_bf16(std::uint16_t half) { return float_of(std::uint32_t{half} << 16); }

/// Apex's rule: add half of the last kept place, round to fp16 and keep the high byte.
STEPCAST_INLINE std::uint8_t to_e5m2(float value) {
  return to_fp16(value + float_of(bits_of(value) & 0xff800000) * 0.125F) >> 8;
}

STEPCAST_INLINE float from_e5m2(std::uint8_t byte) { return from_fp16(byte << 8); }

/// To nearest with ties to even; what is too large becomes the largest value.
STEPCAST_INLINE std::uint8_t to_e4m3(float value) {
  const std::uint32_t sign = bits_of(value) >> 24 & 0x80;
  const std::uint32_t size = bits_of(value) & 0x7fffffff;
  if (size > 0x7f800000) return sign | 0x7f;
  if (size >= bits_of(largest_e4m3)) return sign | 0x7e;
  if (size < bits_of(0x1p-6F)) return sign | (bits_of(float_of(size) + 0x1p14F) - bits_of(0x1p14F));
  return sign | round_off(size - ((127U - 7) << 23), 20);
}

STEPCAST_INLINE float from_e4m3(std::uint8_t byte) {
  const std::uint32_t sign = (byte & 0x80U) << 24;
  const std::uint32_t size = byte & 0x7fU;
  if (size == 0x7f) return float_of(0x7fc00000);
  if (size < 8) return float_of(sign | bits_of(static_cast<float>(size) * 0x1p-9F));
  return float_of(sign | ((size << 20) + ((127U - 7) << 23)));
}

// An fp32 as a bf16, rounded with ties away from zero, and a signed 16-bit remainder. Nothing is lost.

STEPCAST_INLINE std::uint16_t high_half(float value) {
  const std::uint32_t bits = bits_of(value);
  // Rounding a GPU's NaN up would carry into the sign, and make it a zero.
  return ((bits & 0x7fffffff) >= 0x7fff8000 ? bits : bits + 0x8000) >> 16;
}
STEPCAST_INLINE std::uint16_t low_half(float value) { return bits_of(value) & 0xffff; }
STEPCAST_INLINE float from_halves(std::uint16_t high, std::uint16_t low) {
  const std::uint32_t weight = std::uint32_t{high} << 16;
  const std::uint32_t whole = weight + static_cast<std::int16_t>(low);
  // A weight that its owner has set to zero would borrow from the sign, and become a NaN.
  return float_of((whole ^ weight) >> 31 != 0 ? weight : whole);
}

/// The value after a store and a load.
STEPCAST_INLINE float rounded(float value, Type type) {
  switch (type) {
    case Type::fp16: return from_fp16(to_fp16(value));
    case Type::bf16: return from_bf16(to_bf16(value));
    case Type::e4m3: return from_e4m3(to_e4m3(value));
    case Type::e5m2: return from_e5m2(to_e5m2(value));
    default: return value;
  }
}

}  // namespace stepcast::kernels
