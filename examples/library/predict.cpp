// Prints the predicted step time, in seconds, of the job in the given files, and that of its tuned settings.

#include <cstdio>
#include <stepcast/api.hpp>

int main(int argc, char** argv) {
  stepcast::Request request;
  request.files.assign(argv + 1, argv + argc);
  try {
    const stepcast::Prediction prediction = stepcast::simulate(request);
    for (const std::string& warning : prediction.report.warnings) std::fprintf(stderr, "%s\n", warning.c_str());
    std::printf("%.6f\n", prediction.step_seconds);
    std::printf("%.6f\n", stepcast::tune(request).step_seconds);
  } catch (const stepcast::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return static_cast<int>(error.kind());
  }
}
