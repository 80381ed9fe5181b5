import pytest

from tests.support.turns import pipeline, scripted
from toolaware import tool

STYLES = {
    "google": """Get a balance.

        Args:
            account (str, optional): The number,
                with no spaces.
            owner: Set by code.

        Returns:
            In cents.

        Note:
            account: zero if closed.

        Never for cards.
        """,
    "google with no summary": """Args:
        account: The number,
            with no spaces.
        owner: Set by code.
        """,
    "bullets": """Get a balance.

        Parameters:
        - `account`: The number,
          with no spaces.
        - `owner`: Set by code.
        Never for cards.
        """,
    "numpy": """Get a balance.

        Parameters
        ----------
        account : str
            The number,
            with no spaces.
        owner
            Set by code.

        Returns
        -------
        account : int
            In cents.

        Never for cards.
        """,
    "sphinx": """Get a balance.

        :param str account: The number,
            with no spaces.
        :param owner: Set by code.
        :type owner: str
        :returns: In cents.

        Never for cards.
        """,
    "epydoc": """Get a balance.

        @param account: The number,
            with no spaces.
        @type account: str
        @param owner: Set by code.
        @return: In cents.
        """,
}
LEFT = {
    "google": "Get a balance.\n\nReturns:\n    In cents.\n\nNote:\n    account: zero if closed.\n\nNever for cards.",
    "google with no summary": "",
    "bullets": "Get a balance.\n\nNever for cards.",
    "numpy": "Get a balance.\n\nReturns\n-------\naccount : int\n    In cents.\n\nNever for cards.",
    "sphinx": "Get a balance.\n\n:returns: In cents.\n\nNever for cards.",
    "epydoc": "Get a balance.\n\n@return: In cents.",
}


@pytest.mark.parametrize("style", STYLES)
async def test_all_that_describes_no_parameter_describes_the_tool(style):
    def balance(account: str, owner: str): ...

    balance.__doc__ = STYLES[style]
    llm = scripted(("balance", {"account": "1"}))
    await pipeline(llm, [tool(bind={"owner": lambda ctx: "ada"})(balance)]).run("Go")
    offered = llm.calls[0].tools[0]
    assert offered.description == LEFT[style]
    assert offered.parameters["properties"] == {
        "account": {"type": "string", "description": "The number,\nwith no spaces."}
    }


def test_an_entry_for_a_key_of_kwargs_stays_in_the_description():
    def paint(wall: str, **more):
        """Paint.

        Args:
            colour: Red unless given.
            wall: Which one.
        """

    made = tool(paint)
    assert made.description == "Paint.\n\n    colour: Red unless given."
    assert made.parameters["properties"]["wall"]["description"] == "Which one."
