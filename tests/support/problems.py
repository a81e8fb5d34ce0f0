"""The kernel tests' problems that are no plain Case, as text."""

from tests.support import byte_cases, chain_cases, mobile_cases


def chains_and_bytes(with_bf16=True):
    chains = [
        *mobile_cases.TYPED_BLOCKS,
        *mobile_cases.SAMPLES,
        *chain_cases.typed(chain_cases.CHAINS),
        *chain_cases.typed(chain_cases.GROWTHS, ("f16", "bf16")),
    ]
    texts = [chain.text for chain in chains if with_bf16 or chain.type != "bf16"]
    return texts + byte_cases.problems()
