#include "cli/stepcast_program.hpp"

int main(int argc, char** argv) { return stepcast::cli::run_program(stepcast::cli::stepcast_program(), argc, argv); }
