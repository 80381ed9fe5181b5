"""Date arithmetic done by code, since models get it wrong."""

from datetime import date, timedelta


def date_table(today: date) -> list[str]:
    """Lines that turn words such as "next week" into dates. Weeks run from Monday to Sunday."""

    def day(offset: int) -> date:
        return today + timedelta(days=offset)

    monday = -today.weekday()
    weeks = {"this week": monday, "next week": monday + 7, "the week after next": monday + 14}
    return [
        f"tomorrow: {day(1)}; " + "; ".join(f"{day(n):%A}: {day(n)}" for n in range(1, 8)),
        "; ".join(f"{name}: {day(start)} to {day(start + 6)}" for name, start in weeks.items()),
    ]
