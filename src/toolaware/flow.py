"""The turn, written once. Running, resuming and recovering all start here, at the top."""

from toolaware.phases.supervisor import Supervisor


async def flow(phases: Supervisor) -> None:
    context = await phases.assemble()
    decision = await phases.decide(context)
    summary = None
    if decision.needs_tools:
        for number in phases.rounds():
            plan = await phases.select_tools(context, decision, number)
            await phases.execute(plan)
        summary = await phases.summarize(context)
    await phases.compose(context, summary)
