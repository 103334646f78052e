"""Which layers a compressed-tensors config names, in terms that hold for the loaded model.

Its readers match the names of modules, and transformers renames some as it loads. A layer that is
then missed gets random weights. So, as llm-compressor has it, the largest group takes every Linear,
and the rest go by patterns that do not mind what is usually renamed.
"""

import collections
import re
from collections.abc import Sequence

# A file does not give a layer's class, so these go by the names that transformers' models use.
_TABLE = re.compile(
    r"(?:^|[._])(?:emb|embed\w*|wte|wpe|shared|relative_attention_bias|bias_values|transformer\.w"
    r"|tokens?|codebook|reference_points|quer(?:y|ies)_feat\w*|pe_k)"
    r"(?:\.\d+)?$(?<!_out)"
)
_EXPERT = re.compile(r"(?:^|\.)experts\.\d+\.")

_WRAPPERS = r"(?:model\.|language_model\.)*"
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
# Linear layers that a file lacks, since they are tied to a table or are new for a task.
_ABSENT_HEADS = (
    "lm_head", "proj_out", "embed_out", "output_projection", "vocab_projector", "generator_lm_head",
    "lm_loss", "decoder", "score", "classifier", "qa_outputs",
)  # fmt: skip


def is_table(name: str) -> bool:
    """Whether a tensor is an Embedding's."""
    return name.endswith(".weight") and bool(_TABLE.search(name.removesuffix(".weight")))


def is_expert(layer: str) -> bool:
    """Whether it is one of the routed experts, which transformers fuses into a stack."""
    return bool(_EXPERT.search(layer))


def check_experts_are_alike(groups: Sequence[Sequence[str]], dense: Sequence[str]) -> None:
    """transformers decodes all experts as one group, and gives wrong weights for any others."""
    by_group = [experts for layers in groups if (experts := [*filter(is_expert, layers)])]
    modules = {_EXPERT.split(layer)[0] for experts in by_group for layer in experts}
    left = [layer for layer in filter(is_expert, dense) if _EXPERT.split(layer)[0] in modules]
    if len(firsts := [experts[0] for experts in by_group] + left[:1]) > 1:
        raise ValueError(
            f"Cannot save the experts {firsts[0]!r} and {firsts[1]!r} in different formats or "
            "sizes of group, since transformers decodes all experts alike. Give them one format, "
            "whose groups divide all their rows."
        )


def targets_and_ignored(
    groups: Sequence[Sequence[str]], dense: Sequence[str]
) -> tuple[list[list[str]], list[str]]:
    """Each group's `targets`, and `ignore`, from the layers in each and the dense matrices."""
    quantized = [layer for layers in groups for layer in layers]
    bare = {layer: re.sub(f"^{_WRAPPERS}", "", layer) for layer in (*quantized, *dense)}
    if len(set(bare.values())) < len(bare):  # No model of transformers' has such names.
        return [list(layers) for layers in groups], list(dense)
    sharing = collections.defaultdict(set)
    for number, layers in enumerate(groups):
        for layer in layers:
            for pattern in _patterns(bare[layer]):
                sharing[pattern].add(number)

    def target(layer: str) -> str:
        return _whole(next(p for p in _patterns(bare[layer]) if len(sharing[p]) == 1))

    largest = max(groups, key=len)
    targets = [["Linear"] if layers is largest else list(map(target, layers)) for layers in groups]
    if len(groups) > 1:  # transformers finds the group of its fused experts by a pattern for them.
        targets[groups.index(largest)] += map(target, filter(is_expert, largest))
    ignored = [*dense, *_dense_modules([bare[n] for n in dense], [bare[n] for n in quantized])]
    leaves = {layer.rpartition(".")[2] for layer in quantized}
    heads = [head for head in _ABSENT_HEADS if head not in leaves]
    ignored += ["lm_head"] * ("lm_head" in heads) + [rf"re:(?:.*\.)?(?:{'|'.join(heads)})$"]
    return [list(dict.fromkeys(each)) for each in targets], list(dict.fromkeys(ignored))


def _patterns(layer: str) -> list[str]:
    """Those that match it, from the one for any numbers to the one for just its own."""
    ends = [match.start() for match in _NUMBER.finditer(layer)] + [len(layer)]
    return [
        re.escape(layer[:end]) + r"\d+".join(map(re.escape, _NUMBER.split(layer[end:])))
        for end in ends
    ]


def _whole(pattern: str) -> str:
    return f"re:{_WRAPPERS}{pattern}$"


def _dense_modules(dense: Sequence[str], quantized: Sequence[str]) -> list[str]:
    """Patterns for the outermost modules with nothing quantized, such as a vision tower."""

    def enclosing(layer: str) -> list[str]:
        parts = layer.split(".")
        return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]

    modules = {module for layer in quantized for module in enclosing(layer)}
    taken = {pattern for module in modules for pattern in _patterns(module)}
    free = (
        next((p for m in enclosing(layer) for p in _patterns(m) if p not in taken), None)
        for layer in dense
    )
    return [_whole(rf"{pattern}(?:\..*)?") for pattern in free if pattern is not None]
