"""A LangChain agent whose refund tool needs a person's approval. It runs against `agent-reach dev` unchanged."""

from langchain.agents import AgentType, initialize_agent, tool
from langchain.llms.fake import FakeListLLM

from agent_reach import Reach
from agent_reach.starter.langchain import gated, langchain_tools
from agent_reach.starter.tools import Tools, turn


@tool
def refund(order: str) -> str:
    """Refund an order."""
    print(f"Refunded order {order}")
    return "refunded"


# A scripted fake. Replace it with your model.
llm = FakeListLLM(
    responses=[
        "Action: refund\nAction Input: 42",
        "Action: notify\nAction Input: The refund for order 42 is settled.",
        "Final Answer: Done.",
    ]
)

with Reach() as reach:
    tools = Tools(reach, timeout="10m")
    agent_tools = [gated(tools, refund, "Refund order {order}?"), *langchain_tools(tools, single_input=True)]
    agent = initialize_agent(agent_tools, llm, agent=AgentType.ZERO_SHOT_REACT_DESCRIPTION)
    with turn("support-9", 1):
        print(agent.run("The customer wants order 42 refunded."))
