#pragma once

#include <vector>

#include "executor/measure/probes.hpp"

namespace stepcast::executor {

/// A pass, ready to run. The pass and the load must outlive it.
struct LoadedPass {
  const ModelPass& pass;
  std::vector<const LoadList*> lists;

  LoadedPass(const ModelPass& model_pass, Device& device, ModelLoad& load) : pass(model_pass) {
    // The first launch of a kernel loads it.
    for (const Work& work : pass.works) lists.emplace_back(&load.list_for(work))->run(device, Stream::main);
    device.finish(Stream::main);
  }

  template <class After>
  void run(Device& device, const After& after_each) const {
    for (const std::size_t work : pass.order) {
      lists[work]->run(device, Stream::main);
      after_each(work);
    }
  }
  void run(Device& device) const {
    run(device, [](std::size_t) {});
  }
};

}  // namespace stepcast::executor
