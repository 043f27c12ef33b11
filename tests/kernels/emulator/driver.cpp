// Runs kernel calls that arrive on standard input, for builds that Python can't load itself.
//
// A call is its name and signature, then each argument as a value and a byte count. A count other
// than -1 is followed by a tensor's bytes. The reply is every tensor's bytes after the call.
#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "op.h"

namespace shoal::SHOAL_ISA {
extern const OpTable table;
}

namespace {

constexpr size_t kOverhangBytes = 128;

void read_exactly(void* to, size_t size) {
  if (fread(to, 1, size, stdin) != size) exit(0);
}

template <class T>
T read() {
  T value;
  read_exactly(&value, sizeof value);
  return value;
}

std::string read_text() {
  std::string text(read<int64_t>(), 0);
  read_exactly(text.data(), text.size());
  return text;
}

}  // namespace

int main() {
  const shoal::OpTable& table = shoal::SHOAL_ISA::table;
  shoal::Pool pool(3);
  fwrite(&table.column_multiple, 8, 1, stdout);
  fwrite(&table.has_byte_products, 1, 1, stdout);
  while (fflush(stdout) == 0) {
    const std::string name = read_text(), signature = read_text();
    std::vector<shoal::Argument> arguments;
    std::vector<std::vector<char>> tensors;
    for (size_t i = 0; i < signature.size(); ++i) {
      arguments.push_back(read<shoal::Argument>());
      if (const auto size = read<int64_t>(); size >= 0) {
        // NaNs follow each tensor, so a kernel that uses what it reads there is found out.
        char* data = tensors.emplace_back(size + kOverhangBytes, '\xff').data();
        read_exactly(data, size);
        arguments.back().integer = reinterpret_cast<int64_t>(data);
      }
    }
    table.find(name, signature).call(pool, arguments.data());
    for (const auto& tensor : tensors) {
      const size_t size = tensor.size() - kOverhangBytes;
      if (std::string(tensor.data() + size, kOverhangBytes) != std::string(kOverhangBytes, '\xff')) {
        fprintf(stderr, "%s wrote past the end of a tensor\n", name.c_str());
        return 1;
      }
      fwrite(tensor.data(), 1, size, stdout);
    }
  }
}
