#include <nanobind/nanobind.h>

NB_MODULE(_core, module) { module.attr("version") = STEPCAST_VERSION; }
