// This file decodes control flow, PDL instructions and the special registers.
#include "machine.h"
#include "statement.h"

namespace ptxsim {
namespace {

Action branch(Statement& s) {
  s.accept("uni");
  return [target = s.label()](Thread& t) { t.next = target; };
}

Action leave(Statement&) { return exit_thread; }

Action trap(Statement&) {
  return [](Thread&) { fail(kIllegalInstruction, "the kernel trapped"); };
}

Action grid_dependency(Statement& s) {
  if (s.accept("launch_dependents")) return [](Thread& t) { t.cta.launched_dependents = true; };
  s.require({"wait"});
  return [](Thread& t) {
    t.awaited_previous_launch = true;
    if (!t.cta.launched_dependents) t.cluster.launch.device.memory.note_launch_waited();
  };
}

}  // namespace

std::vector<Decoder> flow_decoders() {
  return {{"bra", branch},
          {"ret", leave},
          {"exit", leave},
          {"trap", trap},
          {"griddepcontrol", grid_dependency}};
}

std::function<uint64_t(const Thread&)> special_register(std::string_view name) {
  using T = const Thread&;
  if (name == "%laneid") return [](T t) { return t.lane(); };
  if (name == "%cluster_ctarank") return [](T t) { return t.cta.rank; };
  if (name == "%cluster_nctarank") return [](T t) { return volume(t.cluster.launch.cluster); };
  if (name == "WARP_SZ") return [](T) { return kWarpSize; };

  static const std::map<std::string_view, Shape (*)(T)> kVectors = {
      {"%tid", [](T t) { return unflatten(t.index, t.cluster.launch.block); }},
      {"%ntid", [](T t) { return t.cluster.launch.block; }},
      {"%ctaid", [](T t) { return t.cta.position; }},
      {"%nctaid", [](T t) { return t.cluster.launch.grid; }},
      {"%clusterid", [](T t) { return t.cluster.position; }},
      {"%cluster_ctaid", [](T t) { return unflatten(t.cta.rank, t.cluster.launch.cluster); }},
      {"%cluster_nctaid", [](T t) { return t.cluster.launch.cluster; }}};
  const auto vector = kVectors.find(name.substr(0, name.find('.')));
  const size_t axis = name.back() - 'x';
  if (vector == kVectors.end() || axis > 2) {
    fail(kUnknownInstruction, "the name %s is not modelled", std::string(name).c_str());
  }
  return [read = vector->second, axis](T t) { return read(t)[axis]; };
}

}  // namespace ptxsim
