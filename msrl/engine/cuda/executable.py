"""The native engine on a card: a recording in, a function on its Parameters out."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

from mindspore import Parameter

from msrl.engine import ports
from msrl.engine.cuda.build import build, open_card
from msrl.engine.cuda.driver import Card
from msrl.engine.cuda.launcher import Launcher
from msrl.engine.cuda.parameters import card_parameter, copy_back_small, update_views
from msrl.engine.cuda.render import ForCard, backend
from msrl.engine.ir import Role
from msrl.engine.memory import NativeBinding
from msrl.engine.plans import Plan, plan_for
from msrl.engine.recording.source import Source


def compile_source(source: Source, name: str, bfloat16: bool, index: int) -> "Executable":
    """For card `index`."""
    card = open_card(index)
    if bfloat16 and not card.has_bfloat16:
        warnings.warn(
            f"bfloat16 needs compute capability 8.0, which {card.name} lacks. Products are in float32.",
            stacklevel=1,
        )
    return Executable(
        card, plan_for(source, name, backend(bfloat16 and card.has_bfloat16)), source.parameters
    )


class Executable(ports.Runnable):
    def __init__(self, card: Card, plan: Plan, parameters: Sequence[Parameter]) -> None:
        rendered = plan.rendered
        assert isinstance(rendered, ForCard)
        image, self.source_path = build(card, rendered.source)
        self._launcher = launcher = Launcher(card, rendered.manifest, image, rendered.constants)
        memory, slots, written = {}, {}, set(map(id, plan.written))
        self._card_parameters, self._written = [], []
        for buffer, (slot, start) in rendered.places.items():
            if buffer.role is Role.SHARED:
                end = start + buffer.size * buffer.dtype.itemsize
                memory[buffer] = launcher.host[slot][start:end].view(buffer.dtype)
            elif buffer.role is Role.STATE:
                slots[id(buffer.source)], place = slot, card_parameter(card, buffer.source)
                launcher.bind(slot, place.address)
                self._card_parameters.append(place)
                self._written += [place] if id(buffer.source) in written else []
        # The program needs no address of the host's, but Parameters that share one are refused all the same.
        self.binding = NativeBinding(parameters, {}, slots, written)
        super().__init__(plan.arguments, plan.result, memory)
        self._calls = [ports.caller(call, memory) for call in rendered.host_calls]

    @contextlib.contextmanager
    def _parameters_on_card(self) -> Iterator[None]:
        absent = [each for each in self._card_parameters if not each.is_on_card]
        try:
            for each in absent:
                each.send()
            for each in self._written:
                each.is_written = True
            yield
        finally:
            update_views(absent)

    def _run(self) -> None:
        try:
            self._launcher.run(lambda number: self._calls[number](), self._parameters_on_card)
        finally:
            with self._launcher.card.held():
                copy_back_small(self._written)
