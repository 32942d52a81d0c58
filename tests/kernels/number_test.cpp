#include "kernels/number.hpp"

#include <doctest/doctest.h>

#include <limits>
#include <random>
#include <vector>

#include "kernels/cpu/run.hpp"
#include "kernels/random.hpp"

namespace stepcast::kernels {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

/// Every finite code must come back as itself, and the point between two neighbours must go to the even one.
template <class Code>
int rounding_faults(Code (*encode)(float), float (*decode)(Code), int largest_code) {
  int faults = 0;
  for (int code = 0; code < largest_code; ++code) {
    const float low = decode(code);
    const float middle = low + (decode(code + 1) - low) / 2;
    faults += encode(low) != code || decode(encode(-low)) != -low || encode(middle) != code + code % 2 ||
              encode(std::nextafter(middle, 0.0F)) != code || encode(std::nextafter(middle, infinity)) != code + 1;
  }
  return faults;
}

TEST_CASE("narrow types round to nearest, ties to even") {
  CHECK(rounding_faults<std::uint16_t>(to_fp16, from_fp16, 0x7bff) == 0);
  CHECK(rounding_faults<std::uint16_t>(to_bf16, from_bf16, 0x7f7f) == 0);
  CHECK(rounding_faults<std::uint8_t>(to_e4m3, from_e4m3, 0x7e) == 0);
  CHECK(from_fp16(0x7bff) == 65504);
  CHECK(from_fp16(1) == 0x1p-24F);
  CHECK(from_e4m3(0x7e) == 448);
  CHECK(from_e4m3(1) == 0x1p-9F);
}

TEST_CASE("overflow and NaN survive narrowing, except that e4m3 saturates") {
  CHECK(rounded(65519, Type::fp16) == 65504);
  CHECK(rounded(65520, Type::fp16) == infinity);
  CHECK(rounded(-infinity, Type::bf16) == -infinity);
  CHECK(rounded(-1e9F, Type::e4m3) == -448);
  for (const Type type : {Type::fp16, Type::bf16, Type::e4m3, Type::e5m2}) {
    CHECK(std::isnan(rounded(float_of(0x7f800001), type)));
    CHECK(std::isnan(rounded(float_of(0xffffffff), type)));
  }
}

TEST_CASE("e5m2 follows Apex's rule") {
  const std::vector<std::pair<float, int>> examples{{1.124F, 0x3c}, {1.1246F, 0x3d}, {1.125F, 0x3d}, {-1.375F, 0xbe},
                                                    {0.1F, 0x2e},   {2.5e-5F, 0x01}, {61423, 0x7b},  {61424, 0x7c}};
  for (const auto& example : examples) CHECK(to_e5m2(example.first) == example.second);
  for (int code = 0; code <= 0x7c; ++code) CHECK(to_e5m2(from_e5m2(code)) == code);
}

TEST_CASE("a bf16 and its remainder lose nothing") {
  CHECK(high_half(float_of(0x3f807fff)) == 0x3f80);
  CHECK(high_half(float_of(0x3f808000)) == 0x3f81);
  CHECK(static_cast<std::int16_t>(low_half(float_of(0x3f808000))) == -32768);
  CHECK(static_cast<std::int16_t>(low_half(float_of(0x3dcccccd))) == -13107);
  std::mt19937 random(1);
  int faults = 0;
  for (int trial = 0; trial < 100'000; ++trial) {
    const auto bits = static_cast<std::uint32_t>(random());
    const float joined = from_halves(high_half(float_of(bits)), low_half(float_of(bits)));
    faults += std::isnan(float_of(bits)) ? !std::isnan(joined) : bits_of(joined) != bits;
  }
  CHECK(faults == 0);
}

TEST_CASE("a remainder turns no NaN into a zero, and no zero into a NaN") {
  CHECK(std::isnan(from_bf16(high_half(float_of(0x7fffffff)))));
  CHECK(from_halves(0, 0x8000) == 0);
  CHECK(from_halves(0x8000, 0xffff) == 0);
}

TEST_CASE("the vector conversions give the scalar ones' values for any bits") {
  std::mt19937 random(2);
  std::vector<float> values(50'001);
  for (float& value : values) value = float_of(random() % 2 == 0 ? random() : (random() & 0x8ffff000) | 0x38000000);
  for (const Type type : {Type::fp16, Type::bf16, Type::e4m3, Type::e5m2}) {
    std::vector<std::uint16_t> stored(values.size());
    std::vector<float> back(values.size());
    cpu::convert(
        {.input = values.data(), .output = stored.data(), .elements = std::ssize(values), .formats = {.output = type}});
    cpu::convert(
        {.input = stored.data(), .output = back.data(), .elements = std::ssize(values), .formats = {.input = type}});
    int faults = 0;
    for (std::size_t at = 0; at < values.size(); ++at) {
      faults +=
          std::isnan(values[at]) ? !std::isnan(back[at]) : bits_of(back[at]) != bits_of(rounded(values[at], type));
    }
    CHECK(faults == 0);
  }
}

TEST_CASE("generated values are uniform, and unrelated between neighbours and between keys") {
  constexpr int count = 200'000;
  double sum = 0;
  double squares = 0;
  double with_next = 0;
  double with_other = 0;
  for (int at = 0; at < count; ++at) {
    const double value = random_value(mixed(0, 1), at);
    sum += value;
    squares += value * value;
    with_next += value * random_value(mixed(0, 1), at + 1);
    with_other += value * random_value(mixed(0, 2), at);
  }
  CHECK(std::abs(sum / count) < 0.005);
  CHECK(std::abs(squares / count - 1.0 / 3) < 0.005);
  CHECK(std::abs(with_next / count) < 0.005);
  CHECK(std::abs(with_other / count) < 0.005);
}

}  // namespace
}  // namespace stepcast::kernels
