sources:
  - jsonl: {path: data/pages.jsonl.gz}
rows:
  - language: {column: text, keep: [en]}
  - quality: {column: text, rules: gopher}
  - dedup: {by: text}
  - near_dedup: {column: text, threshold: 0.8}
  - decontaminate: {column: text, source: {jsonl: {path: data/quiz.jsonl}}, source_column: question}
features:
  tokens: {from: text, ops: [{tokenizer: {pretrained: openai-community/gpt2, add_eos: true}}]}
# For Megatron, write `format: megatron` and leave out pack.
output: {path: out/pages, format: binary, shuffle: 0, pack: {columns: [tokens], length: 512, mode: cut}}
