#include <doctest/doctest.h>

#include <random>

#include "sim/formats/shell/script.hpp"
#include "tests/sim/formats/read_job.hpp"

namespace stepcast::testing {
namespace {

/// The arguments after `--go` in the first call that has it, joined by |. One that is not certain ends in ?.
std::string arguments(const std::string& script, const std::string& source = "run.sh") {
  const shell::Findings findings = shell::read_script(script, source, {.flags = {"--go"}});
  if (findings.calls.empty()) return "no call";
  std::string joined;
  for (const shell::Argument& argument : findings.calls[0].arguments) {
    joined += argument.text + (argument.why_unknown.empty() ? "|" : "?|");
    if (argument.text == "--go") joined.clear();
  }
  return joined.substr(0, joined.size() - 1);
}

void check_all(std::initializer_list<std::pair<std::string, std::string>> cases) {
  for (const auto& entry : cases) {
    CAPTURE(entry.first);
    CHECK(arguments(entry.first) == entry.second);
  }
}

TEST_CASE("words expand as in bash") {
  check_all({
      {R"(A="x  y"; t --go $A "$A" '$A' a\ b "" a#b # c)", "x|y|x  y|$A|a b||a#b"},
      {"t --go a \\\n  b \\ \n c 2>&1 >log | tee x &", "a|b|c"},
      {R"(A=(1 "2 3" # no
          4); A+=(5); t --go "${A[@]}" ${A[@]:3} "${A[*]}" ${#A[@]} ${A[-1]})",
       "1|2 3|4|5|5|1 2 3 4 5|4|5"},
      {R"(B=; : "${C:=3}"; t --go ${A:-1} ${B-2} $C ${C:+--on 4} ${D:+5} "$@")", "1|3|--on|4"},
      {R"(F=a/b.c.d; N=F; t --go ${F##*/} ${F%.*} ${F//./-} ${F^^} ${!N})", "b.c.d|a/b.c|a/b-c-d|A/B.C.D|a/b.c.d"},
      {"A=x; A+=' y'; declare -A M=([7b]=32 [13b]=40); S=13b; t --go $A ${M[$S]}", "x|y|40"},
      {"A=6; B=A+1; t --go $((A * (B - 2) / 4)) $((2**3**2)) $((A > 5 ? -1 : 1)) $((1<<4|1)) $[A%4]", "7|512|-1|17|2"},
      {"A=1; ((A += 2)); let A=A*2; ((A++)); t --go $A `expr $A \\* 2` $(echo \"$A*3\" | bc)", "7|14|21"},
  });
}

TEST_CASE("control flow is followed") {
  check_all({
      {"S=b; if [ $S = a ]; then N=1; elif [[ $S == b* && ! -n $U ]]; then N=2; else N=3; fi; t --go $N", "2"},
      {"S=13B; case $S in 7B) N=1;; 13B|14B) N=2 ;; *) exit 1;; esac; t --go $N", "2"},
      {"N=2; [ $N -gt 1 -a -z \"$U\" ] && A=x || A=y; (( N < 2 )) || B=z; t --go $A $B", "x|z"},
      {"for i in 1 2 3; do [ $i = 3 ] && break; A+=($i); done; t --go ${A[@]}", "1|2"},
      {"set -- --n 4; while [[ $# -gt 0 ]]; do case $1 in --n) N=$2; shift;; esac; shift; done; t --go $N", "4"},
      {"N=1; f() { local N=$1; M=$N; return; M=0; }; function g { t --go $N $M; }; f 5; (N=9); g", "1|5"},
      {"[ -z \"$1\" ] && { echo usage --go; exit 1; }\nt --go 1", "1"},
      {"C='t --go 1'; echo $C; srun -l bash -c \"cd /x && $C 2\"", "1|2"},
      {"C='t --go \"a b\"'; eval $C", "a b"},
      {"N=3; cat <<E >x.json\n{it's}\nE\nsbatch <<E\nt --go $N\nE\n", "3"},
      {"read -r -d '' A <<'E'\n1\n2\nE\nwhile true; do t --go $A; done", "1|2"},
  });
}

TEST_CASE("what only running would tell stays unknown, and spoils nothing else") {
  check_all({
      {"N=$(nvidia-smi -L | wc -l); t --go $((N * 2)) ${N:-1} $U $((U + 1)) $((1 / 0)) 5", "?|?|?|?|?|5"},
      {"A=(1 2); if [ -d x ]; then A+=(3); fi; A+=(4); t --go ${A[@]}", "1|2|3?|4"},
      {"N=2; M=1; if grep -q a b; then N=4; fi; [ -f x ] || { M=0; exit 1; }; t --go $N $M", "4?|2?|1"},
  });
}

TEST_CASE("a script is never run, and sees nothing of this process's environment") {
  const ScratchFolder folder;
  const std::string marker = folder.path() / "ran";
  CHECK(arguments("touch " + marker + "; echo x > " + marker + "; t --go $(touch " + marker + ") $PATH") == "?|?");
  CHECK_FALSE(std::filesystem::exists(marker));
}

TEST_CASE("a file sourced from the script's folder is read") {
  const ScratchFolder folder;
  folder.write("sizes.sh", "N=7");
  const std::string script = R"sh(D=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd); source "$D/sizes.sh"; t --go $N)sh";
  CHECK(arguments(script, folder.path() / "run.sh") == "7");
}

TEST_CASE("a broken or endless script is refused") {
  const auto error = [](const std::string& script) { return input_error_of([&] { arguments(script); }); };
  check_mentions(error("A=1\nB=(x\ny"), {"run.sh:2", "closing )", "truncated"});
  check_mentions(error("\nif true; then\nA=\"x\"\n"), {"run.sh:2", "`fi`"});
  check_mentions(error("cat <<A <<B\nA\nB"), {"one here-document"});
  check_mentions(error("f() { f; }; f"), {"limit of 100"});
  check_mentions(error(std::string(50'000, '(') + " x"), {"run.sh:1"});
  check_mentions(error("A=x; while true; do A=$A$A; done"), {"limit of work"});
  check_mentions(error("while :; do while :; do while :; do :; done; done; done"), {"limit of work"});
}

TEST_CASE("any number of words that only run the rest are passed over") {
  std::string prefixes;
  for (int count = 0; count < 20'000; ++count) prefixes += "exec time nohup ";
  CHECK(arguments(prefixes + "t --go x") == "x");
}

TEST_CASE("any cut or garbled script is read or refused, and nothing worse") {
  const std::string script = example("megatron-llama-8b.sh");
  const std::string marks = "$(){}[]\"'`\\;|&<>#=\n ";
  std::mt19937 random(4);
  int refused = 0;
  constexpr int rounds = 500;
  for (int round = 0; round < rounds; ++round) {
    std::string garbled = round % 2 ? script : script.substr(0, 1 + random() % script.size());
    for (int edit = 0; edit < 3; ++edit) garbled[random() % garbled.size()] = marks[random() % marks.size()];
    refused += input_error_of([&] { arguments(garbled); }) != "no error";
  }
  CHECK(refused > 0);
  CHECK(refused < rounds);
}

}  // namespace
}  // namespace stepcast::testing
