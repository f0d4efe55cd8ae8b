"""Fine-tune all of a Hugging Face MoE, its remote experts too, with transformers' Trainer.

experts serve --model MODEL --dtype float32 --train sync
EXPERTS_PEERS=ADDRESS python examples/train_with_trainer.py [--model MODEL] [--steps 20] [--resume]

For the same run without servers, change only the line that loads the model:

model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
"""

import argparse
from pydoc_data.topics import topics

import transformers

import experts

CONTEXT = 64


def main(name: str, steps: int, output: str, resume: bool) -> None:
    model = experts.RemoteModelForCausalLM.from_pretrained(name, dtype="float32", dht=experts.connect())
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(" ".join(topics["specialnames"].split()))["input_ids"]
    texts = [ids[start : start + CONTEXT] for start in range(0, len(ids) - CONTEXT, CONTEXT)]
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(output, max_steps=steps, save_steps=10, logging_steps=1),
        train_dataset=[{"input_ids": text, "labels": text} for text in texts],
        processing_class=tokenizer,
        data_collator=transformers.default_data_collator,
    )
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()  # an ordinary checkpoint, which transformers loads and servers serve


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="tuned", help="the folder for checkpoints and the result")
    parser.add_argument("--resume", action="store_true", help="from the last checkpoint in that folder")
    arguments = parser.parse_args()
    main(arguments.model, arguments.steps, arguments.output, arguments.resume)
