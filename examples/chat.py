"""Chat with Granite, or another supported MoE model, whose experts are on the swarm.

experts serve --model ibm-granite/granite-3.1-1b-a400m-instruct --experts 0:16
experts serve --model ibm-granite/granite-3.1-1b-a400m-instruct --experts 16:32 --peers ADDRESS
python examples/chat.py --peers ADDRESS
"""

import argparse
import sys

from transformers import AutoTokenizer, TextStreamer

from experts import RemoteModelForCausalLM, connect


def main(name: str, peers: str | None, max_new_tokens: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = RemoteModelForCausalLM.from_pretrained(name, dht=connect(peers))
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    chat = []
    print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    for line in filter(str.strip, sys.stdin):
        chat.append({"role": "user", "content": line.strip()})
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=max_new_tokens, streamer=streamer)
        answer = tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        chat.append({"role": "assistant", "content": answer})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--peers", help="default: EXPERTS_PEERS")
    parser.add_argument("--max-new-tokens", type=int, default=200)
    arguments = parser.parse_args()
    main(arguments.model, arguments.peers, arguments.max_new_tokens)
