// How long the viewer takes to lay out a frame, and to answer a changed setting. Exits 1 if either misses its target.

#include <fmt/core.h>

#include <algorithm>
#include <ctime>
#include <random>

#include "sim/base/document.hpp"
#include "viewer/frame.hpp"
#include "viewer/session.hpp"

namespace {

using namespace stepcast;
using namespace stepcast::viewer;

constexpr int class_count = 8;
constexpr int lanes_per_class = 4;

/// Processor time, over all threads, so that a busy machine does not count.
template <class Work>
double median_milliseconds(Work work) {
  std::vector<double> times;
  for (int round = 0; round < 21; ++round) {
    const std::clock_t start = std::clock();
    work(round);
    times.push_back(1e3 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

/// Every lane is crowded with spans of random lengths and kinds, which is the worst case for merging.
Timeline crowded_timeline(int span_count) {
  std::mt19937 random(1);
  Timeline timeline;
  timeline.classes.resize(class_count);
  for (int lane = 0; lane < class_count * lanes_per_class; ++lane) {
    timeline.lanes.push_back({lane / lanes_per_class, "stream"});
    Picoseconds now = 0;
    for (int index = 0; index < span_count / (class_count * lanes_per_class); ++index) {
      const Picoseconds start = now + static_cast<Picoseconds>(random() % 20'000'000);
      now = start + static_cast<Picoseconds>(random() % 60'000'000);
      timeline.spans.push_back({lane, start, now, lane % lanes_per_class == 0 ? SpanKind::kernel : SpanKind::transfer,
                                static_cast<Purpose>(random() % 4)});
    }
    timeline.classes[lane / lanes_per_class].end = now;
  }
  return timeline;
}

std::size_t lay_out_frame(const Scene& scene, const Viewport& view, std::vector<Rectangle>& rectangles) {
  rectangles.clear();
  for (const Row& row : rows_of(scene, std::vector<bool>(scene.classes.size(), true), 0, 20))
    lay_out_row(scene, row, view, {}, rectangles);
  return rectangles.size();
}

/// Returns the milliseconds of the slowest zoom.
double report_layout(int span_count) {
  const Scene scene = make_scene(crowded_timeline(span_count));
  std::vector<Rectangle> rectangles;
  double slowest = 0;
  for (const int zoom : {1, 10, 100}) {
    const Viewport view{0, scene.length / zoom, 1200};
    const double milliseconds = median_milliseconds([&](int) { lay_out_frame(scene, view, rectangles); });
    fmt::print("{:>9} spans, zoom {:>3}: {:5.2f} ms, {:>6} rectangles\n", scene.timeline.spans.size(), zoom,
               milliseconds, rectangles.size());
    slowest = std::max(slowest, milliseconds);
  }
  return slowest;
}

double report_what_if() {
  constexpr std::string_view job = R"(
    model: {layers: 24, hidden: 1024, heads: 16, vocab: 30528, seq: 512, causal: false}
    cluster: {topology: dgx-a100, gpus: 512}
    batch: {micro: 8}
    training: {precision: fp16}
    optimizer: {kind: lamb, max_grad_norm: 1})";
  Session session({});
  session.show({simulate_document("bench", draft_of_job_file(parse_yaml(job, "bench"), "bench"))});
  std::vector<Rectangle> rectangles;
  const double milliseconds = median_milliseconds([&](int round) {
    session.edit("optimizer.dwu_num_blocks", std::to_string(1 + round % 16));
    session.wait();
    if (session.problem()) throw CheckFailure(session.problem()->message);
    lay_out_frame(session.current()->scene, {0, session.current()->scene.length, 1200}, rectangles);
  });
  fmt::print("A changed LAMB setting on 512 GPUs, simulated and laid out: {:.2f} ms\n", milliseconds);
  return milliseconds;
}

}  // namespace

int main() {
  report_layout(100'000);
  const bool lays_out_in_time = report_layout(1'000'000) < 4;
  const bool answers_in_time = report_what_if() < 50;
  return lays_out_in_time && answers_in_time ? 0 : 1;
}
