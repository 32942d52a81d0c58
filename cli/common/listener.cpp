#include "cli/common/listener.hpp"

#include "cli/common/print.hpp"

namespace stepcast::cli {

void give_json(const Arguments& arguments, const Value& json) {
  arguments.listener != nullptr ? arguments.listener->take_json(json) : print_json(json);
}

void give_warnings(const Arguments& arguments, const Notes& notes) {
  arguments.listener != nullptr ? arguments.listener->take_warnings(notes) : print_warnings(notes);
}

}  // namespace stepcast::cli
