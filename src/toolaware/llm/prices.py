"""What a call costs, from the table that ships inside genai-prices. Nothing is ever fetched."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo


class Tokens(NamedTuple):
    """`input` includes the tokens read from and written to the provider's cache."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0


@lru_cache(maxsize=256)
def listing(model: str, seller: str) -> "ModelInfo | None":
    """The table's entry for a model at `seller`, a provider's id or an API's URL. The first call is slow."""
    from genai_prices import Usage, calc_price

    try:
        if "://" in seller:
            return calc_price(Usage(), model, provider_api_url=seller).model
        return calc_price(Usage(), model, provider_id=seller).model
    except LookupError:
        return None


def cost(entry: "ModelInfo", tokens: Tokens) -> float:
    """US dollars, as `genai_prices.calc_price` gives them."""
    # That function checks the entry anew on every call, which takes 30 times as long as this.
    prices = vars(entry.get_prices(datetime.now(UTC)))

    def rate(name: str, default: float = 0.0) -> float:
        price: Any = prices.get(name)
        if hasattr(price, "tiers"):
            price = next((t.price for t in reversed(price.tiers) if tokens.input > t.start), price.base)
        return default if price is None else float(price)

    fresh = rate("input_mtok")
    return (
        rate("requests_kcount") / 1e3
        + (
            max(tokens.input - tokens.cache_read - tokens.cache_write, 0) * fresh
            + tokens.cache_read * rate("cache_read_mtok", fresh)
            + tokens.cache_write * rate("cache_write_mtok", fresh)
            + tokens.output * rate("output_mtok")
        )
        / 1e6
    )
