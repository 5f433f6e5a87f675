"""Files that ops read."""

import sentencepiece
import tokenizers

BERT = "google-bert/bert-base-uncased"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

SENTENCES = [
    "The miller grinds the grain before the morning comes.",
    "Grain comes in sacks, and the sacks come by the river.",
    "The river turns the wheel, and the wheel turns the stone.",
    "Nothing is lost between the sack and the stone!",
    "Is the flour finer when the stone is turning slowly?",
]


def write_bert_vocabulary(folder):
    ids = tokenizers.Tokenizer.from_pretrained(BERT).compile().get_vocab()
    path = folder / "vocab.txt"
    path.write_text("".join(f"{token}\n" for token in sorted(ids, key=ids.get)), encoding="utf-8")
    return path


def write_sentencepiece(folder):
    path = folder / "pieces.model"
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(SENTENCES), model_writer=file, vocab_size=50, minloglevel=2
        )
    return path
