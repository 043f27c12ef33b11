// The one calling convention for kernels: a name and a list of 64-bit arguments. A call is then
// plain data, which a recording can keep and replay.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "thread_pool.h"

namespace shoal {

// Pointers travel as integers. A struct of pointers and int64 travels as its fields, in order.
union Argument {
  int64_t integer;
  double real;

  template <class T>
  T as() const {
    if constexpr (std::is_pointer_v<T>) return reinterpret_cast<T>(integer);
    else if constexpr (std::is_floating_point_v<T>) return static_cast<T>(real);
    else if constexpr (std::is_integral_v<T>) return static_cast<T>(integer);
    else {
      T fields;
      std::memcpy(&fields, this, sizeof fields);
      return fields;
    }
  }
};

struct Op {
  const char* name;
  std::string (*signature)();  // a letter for each argument: 'r' for a real, 'i' for the rest
  void (*call)(Pool&, const Argument*);
};

// Adapts `void kernel(Pool&, ...)` to the convention.
template <auto kernel>
struct Adapter;

template <class... Parameters, void (*kernel)(Pool&, Parameters...)>
struct Adapter<kernel> {
  static constexpr size_t kCounts[] = {(sizeof(Parameters) + 7) / 8 ...};  // of arguments
  static constexpr bool kAreReal[] = {std::is_floating_point_v<Parameters>...};

  static constexpr size_t first_of(size_t parameter) {
    return parameter ? first_of(parameter - 1) + kCounts[parameter - 1] : 0;
  }

  static std::string signature() {
    std::string letters;
    for (size_t i = 0; i < sizeof...(Parameters); ++i) {
      letters.append(kCounts[i], kAreReal[i] ? 'r' : 'i');
    }
    return letters;
  }

  template <size_t... I>
  static void unpack(Pool& pool, const Argument* arguments, std::index_sequence<I...>) {
    kernel(pool, arguments[first_of(I)].template as<Parameters>()...);
  }

  static void call(Pool& pool, const Argument* arguments) {
    unpack(pool, arguments, std::index_sequence_for<Parameters...>{});
  }
};

template <auto kernel>
constexpr Op op(const char* name) {
  return {name, Adapter<kernel>::signature, Adapter<kernel>::call};
}

// The kernels as compiled for one instruction set.
struct OpTable {
  int64_t column_multiple;  // a packed weight's outputs are padded to a multiple of this
  bool has_byte_products;   // whether an instruction sums products of whole bytes
  const Op* ops;
  size_t size;

  const Op& find(const std::string& name, const std::string& signature) const {
    for (size_t i = 0; i < size; ++i) {
      if (name == ops[i].name && signature == ops[i].signature()) return ops[i];
    }
    throw std::invalid_argument("no kernel " + name + "(" + signature + ")");
  }
};

}  // namespace shoal
