// ConvChain: the adapters of its links, whose blocks run as one.
#include <algorithm>

#include "core/error.hpp"
#include "ort/channel_range.hpp"
#include "ort/convolution.hpp"

namespace onnxfuse::ort {
namespace {

// The same run of bytes in each pixel of a tensor.
struct Stripe {
  intptr_t start;
  int64_t bytes, pitch, pixels;

  Stripe(const void* data, DataType type, int64_t channels, int64_t gap, int64_t count)
      : start(reinterpret_cast<intptr_t>(data)),
        bytes(channels * size_of(type)),
        pitch((channels + gap) * size_of(type)),
        pixels(data ? count : 0) {}

  intptr_t end() const { return start + (pixels - 1) * pitch + bytes; }
  bool meets(const Stripe& other) const {
    if (!pixels || !other.pixels || end() <= other.start || other.end() <= start) return false;
    if (pitch != other.pitch) return true;
    const int64_t shift = ((other.start - start) % pitch + pitch) % pitch;
    return shift < bytes || shift + other.bytes > pitch;
  }
};

Stripe input_of(const Step& step) {
  const ConvProblem& p = step.layer;
  return {step.buffers.get(Operand::kX), p.types.input, p.channels, p.input_gap, p.input_pixels()};
}

Stripe residual_of(const Step& step) {
  const ConvProblem& p = step.layer;
  return {p.residual_broadcast ? nullptr : step.buffers.get(Operand::kZ), p.types.output, p.filters,
          p.residual_gap, p.output_pixels()};
}

Stripe result_of(const Link& link) {
  const auto& [name, wiring, p, buffers, offset] = link.block.main();
  return {buffers.output(), p.types.output, p.filters, p.output_gap, p.output_pixels()};
}

// A kernel works on all links at once, so only a link's X may hold what another link writes. A
// result that is not stored may also take the place of an earlier link's Z.
void require_no_race(const std::vector<Link>& links) {
  for (const Link& writer : links) {
    const Stripe written = result_of(writer);
    for (const Link& other : links) {
      if (&other == &writer) continue;
      bool meets = written.meets(result_of(other));
      for (const Step& step : other.block.steps) {
        const bool is_passed_on = &other == &writer + 1 && step.name != "shortcut";
        meets |= !is_passed_on && written.meets(input_of(step));
        meets |= (writer.stored || &other > &writer) && written.meets(residual_of(step));
      }
      require(!meets, "link ", &writer - links.data() + 1, " overwrites channels that link ",
              &other - links.data() + 1, " uses");
    }
  }
}

template <class Action> void as_link(int number, Action action) {
  try {
    action();
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(join_text("in link ", number, ", ", error.what()));
  }
}

const OpSpec& op_of_link(const Node& node, const std::string& prefix) {
  const std::string name = prefix + "op";
  require(node.is_set(name.c_str()), "attribute ", name, " is missing");
  node.choice(name.c_str(), {"FusedConv", "FusedGemm", "MobileConv", "QuantizedConv"});
  const std::string op = *node.text(name.c_str());
  return *std::ranges::find(op_table(), op, &OpSpec::name);
}

class ConvChain final : public Convolution {
 public:
  explicit ConvChain(const Node& node) : Convolution(node), spec_(node.spec()) {
    const int count = node.is_set("conv2_op") ? 3 : 2;
    require(int(node.output_count()) <= count, "it has more outputs than links");
    std::vector<bool> is_used(spec_.inputs.size());
    for (int number = 1; number <= count; ++number) {
      const int slot = number % count;
      const std::string prefix = kLinkPrefixes[slot];
      const OpSpec& op = op_of_link(node, prefix);
      const Node link = node.link(op, slot);
      Member& member =
          members_.emplace_back(slot, slot && node.flag((prefix + "transient").c_str()),
                                op.name == std::string_view("FusedConv"));
      as_link(number, [&] {
        member.adapter.reset(static_cast<Convolution*>(make_adapter(link).release()));
        member.offset = read_channel(link, "output_start").value_or(0);
        if (number > 1)
          members_[number - 2].offset -= read_channel(link, "input_start").value_or(0);
      });
      for (const Parameter& input : op.inputs)
        if (const int position = link.position_of(input.name); position >= 0)
          is_used[position] = true;
    }
    node.refuse_unread();
    for (size_t i = 0; i < is_used.size() && i < node.input_count(); ++i)
      if (!is_used[i]) refused_.push_back(int(i));
  }

  void compute(Call& call) const override {
    for (const int position : refused_)
      require(!call.has_input(position), "input ", spec_.inputs[position].name,
              " is set, but has no use here");
    Convolution::compute(call);
  }

  void enqueue(Call& call, Convolver& convolver) const override {
    std::vector<Scratch> held;
    std::vector<Link>& waiting = convolver.waiting;
    Tensor x, gate;
    for (const Member& member : members_) {
      require(!gate || member.takes_gate, "the link after a gate must be a FusedConv");
      LinkView view{member.slot, x, gate, {}, {}, held};
      const size_t before = waiting.size();
      call.link = &view;
      as_link(int(&member - members_.data()) + 1,
              [&] { member.adapter->enqueue(call, convolver); });
      call.link = nullptr, x = view.y, gate = view.gate;
      // A link that is empty, or that its Z broadcasts, has left no block. The rest start anew.
      if (waiting.size() <= before) {
        convolver.flush();
        continue;
      }
      waiting.back().stored = view.has_output && !member.is_transient;
      if (before) waiting.back().offset = (&member - 1)->offset;
      require_no_race(waiting);
    }
    convolver.flush();
  }

 private:
  struct Member {
    int slot;
    bool is_transient, takes_gate;
    std::unique_ptr<Convolution> adapter;
    int64_t offset = 0;  // the channel of the next link's input at which its result starts
  };

  const OpSpec& spec_;
  std::vector<Member> members_;
  std::vector<int> refused_;  // the inputs that no link's op has
};

}  // namespace

std::unique_ptr<Operator> make_conv_chain(const Node& node) {
  return std::make_unique<ConvChain>(node);
}

}  // namespace onnxfuse::ort
