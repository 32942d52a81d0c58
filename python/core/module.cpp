#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stepcast/api.hpp>

namespace {

namespace nb = nanobind;

// Paths, and so messages, need not be UTF-8. Both travel as bytes.

std::string text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
nb::bytes bytes_of(const std::string& text) { return nb::bytes(text.data(), text.size()); }

nb::tuple outcome(int status, const std::string& message, const stepcast::Report& report) {
  nb::list warnings;
  for (const std::string& warning : report.warnings) warnings.append(bytes_of(warning));
  return nb::make_tuple(status, bytes_of(message), bytes_of(report.json), warnings);
}

nb::tuple call(const std::string& command, const std::vector<nb::bytes>& words,
               const std::map<std::string, std::string>& texts, const nb::callable& progress) {
  stepcast::Request request{.texts = texts};
  for (const nb::bytes& word : words) request.flags.push_back(text_of(word));
  request.on_progress = [&progress](const std::string& label, std::int64_t done, std::int64_t total) {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    progress(bytes_of(label), done, total);
  };
  try {
    const stepcast::Report report = [&] {
      const nb::gil_scoped_release no_gil;
      return stepcast::call(command, request);
    }();
    return outcome(0, {}, report);
  } catch (const stepcast::Error& error) {
    return outcome(static_cast<int>(error.kind()), error.what(), error.report());
  }
}

}  // namespace

NB_MODULE(_core, module) {
  module.attr("version") = stepcast::version();
  module.def("call", call);
}
