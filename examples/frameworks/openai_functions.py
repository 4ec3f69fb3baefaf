"""A function-calling loop whose model can ask a person. It runs against `agent-reach dev` unchanged."""

import json

from agent_reach import Reach
from agent_reach.starter.tools import Tools, openai_functions, turn


def create_chat_completion(messages, functions):
    """A scripted fake of:

    openai.ChatCompletion.create(model="gpt-4", messages=messages, functions=functions).choices[0].message
    """
    if messages[-1]["role"] == "function":
        return {"role": "assistant", "content": f"They said: {json.loads(messages[-1]['content']).get('answer')}"}
    arguments = json.dumps({"text": "Which courier for order 7?", "choices": ["DHL", "UPS"]})
    return {"role": "assistant", "content": None, "function_call": {"name": "ask", "arguments": arguments}}


with Reach() as reach:
    tools = Tools(reach, timeout="10m")
    messages = [{"role": "user", "content": "Ship order 7."}]
    while function_call := (reply := create_chat_completion(messages, openai_functions())).get("function_call"):
        with turn("shipping-7", len(messages)):
            messages += [reply, tools.dispatch(function_call)]
    print(reply["content"])
