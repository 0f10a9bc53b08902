"""Leaves the large frozen base of a peft model out of saved states."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from covey._search import state_samples

# A smaller base is saved, so it may differ from job to job.
_LEAST_BYTES = 64 << 20


def _frozen_in(model: nn.Module) -> dict[str, nn.Parameter]:
    return {
        name: parameter
        for prefix, module in model.named_modules()
        if "peft_config" in vars(module)
        for name, parameter in module.named_parameters(prefix, remove_duplicate=False)
        # Each job may draw another new head, whose first copy peft keeps and never uses.
        if not parameter.requires_grad and ".original_module." not in name
    }


class FrozenBase:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._found: dict[str, nn.Parameter] | None = None

    def _parameters(self) -> dict[str, nn.Parameter]:
        """Those that are frozen now, and have been whenever this was asked before."""
        frozen = _frozen_in(self._model)
        if self._found is not None:
            self._found = {name: each for name, each in frozen.items() if name in self._found}
        else:
            self._found = frozen if sum(p.nbytes for p in frozen.values()) >= _LEAST_BYTES else {}
        return self._found

    @contextlib.contextmanager
    def left_out(self) -> Iterator[None]:
        """Within it, the model's `state_dict` lacks the base, and loading does not miss it."""
        names = self._parameters()

        def is_kept(key: str) -> bool:
            # A quantized weight has more entries under its name.
            return key not in names and f"{key.partition('.weight.')[0]}.weight" not in names

        def drop(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
            for key in [key for key in state if not is_kept(key)]:
                del state[key]

        def excuse(module: nn.Module, result: Any) -> None:
            result.missing_keys[:] = filter(is_kept, result.missing_keys)

        with contextlib.ExitStack() as hooks:
            if names:
                hooks.enter_context(self._model.register_state_dict_post_hook(drop))
                hooks.enter_context(self._model.register_load_state_dict_post_hook(excuse))
            yield

    def samples(self) -> dict[str, list[float]]:
        return {name: state_samples.of({name: p.data}) for name, p in self._parameters().items()}

    def check(self, saved: dict[str, list[float]]) -> None:
        """Adapters mean nothing on another base."""
        own = self.samples()
        for name in own.keys() & saved.keys():
            if own[name] != saved[name]:
                raise ValueError(
                    f"the frozen weight {name} differs from that of the state to be loaded; "
                    "set one seed for all jobs before you make the base model"
                )
