// The Python module: picks an instruction set, and runs lists of kernel calls on a thread pool.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "channel.h"
#include "populate.h"
#include "processor.h"

namespace nb = nanobind;

namespace shoal {

namespace {

InstructionSet named(const std::string& isa) {
  for (const InstructionSet& set : instruction_sets()) {
    if (isa == set.name) return set;
  }
  throw std::invalid_argument("this processor can't run the " + isa + " kernels");
}

struct Machine {
  Machine(const std::string& isa, int threads) : set(named(isa)), pool(threads) {}

  void populate(const Arrays& arrays, int64_t first, int64_t end) {
    const std::lock_guard lock(busy);
    populate_rows(pool, arrays, first, end);
  }

  const InstructionSet set;
  Pool pool;
  std::mutex busy;
};

class Program {
 public:
  explicit Program(Machine& machine) : machine_(machine) {}

  void add(const std::string& name, const nb::list& values) {
    std::string signature;
    std::vector<Argument> arguments(values.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      const nb::object value = values[i];
      const bool is_real = nb::isinstance<nb::float_>(value);
      if (is_real) arguments[i].real = nb::cast<double>(value);
      else arguments[i].integer = nb::cast<int64_t>(value);
      signature += is_real ? 'r' : 'i';
    }
    calls_.push_back({&machine_.set.table->find(name, signature), std::move(arguments)});
  }

  // Says that the last call reads this weight. It is prefetched from the previous such call on.
  void note_weight(int64_t codes, int64_t codes_bytes, int64_t scales, int64_t scales_bytes,
                   int64_t tasks) {
    calls_.at(last_matmul_).next_weight = {codes, codes_bytes, scales, scales_bytes, tasks};
    last_matmul_ = calls_.size() - 1;
  }

  void run() {
    const std::lock_guard lock(machine_.busy);
    for (const auto& [op, arguments, next_weight] : calls_) {
      if (next_weight.codes) machine_.pool.expect(next_weight);
      op->call(machine_.pool, arguments.data());
    }
  }

 private:
  struct Call {
    const Op* op;
    std::vector<Argument> arguments;
    WeightArrays next_weight{};
  };

  Machine& machine_;
  std::vector<Call> calls_;
  size_t last_matmul_ = 0;
};

// Bytes of any length, from a channel's one sender. Each piece begins with the whole's length.
void send_bytes(Channel& channel, const nb::bytes& message) {
  const char* bytes = message.c_str();
  const int64_t total = message.size(), room = channel.slot_bytes - sizeof total;
  const nb::gil_scoped_release unlocked;
  for (int64_t done = 0; done == 0 || done < total; done += room) {
    char* piece = static_cast<char*>(channel.begin_sending(channel.slot_bytes));
    std::memcpy(piece, &total, sizeof total);
    std::memcpy(piece + sizeof total, bytes + done, std::min(room, total - done));
    channel.end_sending();
  }
}

nb::bytes receive_bytes(Channel& channel) {
  std::string message;
  {
    const nb::gil_scoped_release unlocked;
    size_t total;
    do {
      const char* piece = static_cast<const char*>(channel.message_from(0));
      std::memcpy(&total, piece, sizeof total);
      const size_t room = channel.slot_bytes - sizeof total;
      message.append(piece + sizeof total, std::min(room, total - message.size()));
      channel.end_receiving();
    } while (message.size() < total);
  }
  return nb::bytes(message.data(), message.size());
}

}  // namespace
}  // namespace shoal

NB_MODULE(_native, module) {
  using namespace shoal;
  nb::set_leak_warnings(false);  // an engine that is still open at exit is no leak

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : instruction_sets()) names.push_back(set.name);
    return names;
  });
  nb::class_<Machine>(module, "Machine")
      .def(nb::init<const std::string&, int>())
      .def("populate", &Machine::populate, nb::call_guard<nb::gil_scoped_release>())
      .def_prop_ro("column_multiple", [](Machine& m) { return m.set.table->column_multiple; })
      .def_prop_ro("has_byte_products", [](Machine& m) { return m.set.table->has_byte_products; })
      .def_prop_ro("has_matrix_unit", [](Machine& m) { return m.set.has_matrix_unit; })
      .def_prop_ro("has_spare_adders", [](Machine& m) { return m.set.has_spare_adders; });
  nb::class_<Program>(module, "Program")
      .def(nb::init<Machine&>(), nb::keep_alive<1, 2>())
      .def("add", &Program::add)
      .def("note_weight", &Program::note_weight)
      .def("run", &Program::run, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<Channel>(module, "Channel")
      .def(nb::init<uintptr_t, int64_t, int, int, int, int, double, double>())
      .def_static("bytes_needed", &Channel::bytes_needed)
      .def_prop_ro("address", [](const Channel& c) { return reinterpret_cast<uintptr_t>(&c); })
      .def("send", &send_bytes)
      .def("receive", &receive_bytes)
      .def("close", &Channel::close);
}
