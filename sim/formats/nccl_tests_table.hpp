#pragma once

#include <map>
#include <string>
#include <vector>

#include "sim/base/notes.hpp"
#include "sim/cluster/measured_sweep.hpp"

namespace stepcast {

/// The out-of-place half of one row.
struct NcclTestsRow {
  std::int64_t bytes = 0;
  std::int64_t buffer_bytes = 0;  ///< The count times the type's width: one rank's part where the buffer is split.
  std::string redop;
  bool has_root = false;
  double time_us = 0;
  double algorithm_rate = 0;  ///< GB/s, to two decimals.
  double bus_rate = 0;
  bool checked = false;
  bool checked_in_place = false;
};

/// One table of a log, with what was printed above it.
struct NcclTestsTable {
  Origin origin;
  std::string program;                        ///< "all_reduce", from the name of the test.
  std::map<std::int64_t, std::string> hosts;  ///< By rank.
  int nodes = 0;  ///< How many hosts differ. Counted once, since many sweeps can follow one list.
  std::string gpu;
  bool has_redop_column = true;
  std::vector<NcclTestsRow> rows;
};

/// Works out the operation and the ranks, which many logs do not state, from the columns.
MeasuredSweep sweep_of(const NcclTestsTable& table, Notes& notes);

}  // namespace stepcast
