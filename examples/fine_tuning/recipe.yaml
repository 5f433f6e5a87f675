sources:
  - jsonl: {path: data/chats.jsonl}
features:
  tokens:
    from: messages
    ops:
      - chat: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}
      - truncate: {length: 128}
output: {path: out/chats, format: binary, shuffle: 0, pack: {length: 128}}
