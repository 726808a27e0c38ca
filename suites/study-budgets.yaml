# Which cache for which model: the settings of llama.cpp, vLLM and our own for each budget.
# docs/findings.md says which files it needs in the current folder.
#
# For each budget and engine, the candidate is the setting with the most bits that fits, and the keys
# get the odd bit. q8_0 and q4_0 are there too, since only they are fast in default CUDA builds.
# The comparisons are each variant against the released model. The best has the least KL.
name: study-budgets
variants:
  - released
  - q8_0
  # A half of the 16-bit cache.
  - {name: q8_0-q5_1, cache: {keys: q8_0, values: q5_1}}
  - fp8
  - {name: fit7, cache: fit7, <<: &exact {recent: 16, sinks: 4}}
  # A third.
  - {name: q5_1-q4_0, cache: {keys: q5_1, values: q4_0}}
  - q4_0
  - int4_per_token_head
  - {name: fit5-fit4, cache: {keys: fit5, values: fit4}, <<: *exact}
  # A quarter and an eighth, which no engine reaches.
  - {name: fit4-fit3, cache: {keys: fit4, values: fit3}, <<: *exact}
  - {name: fit3-echo-400, cache: fit3, keep: 400, evict: echo, <<: *exact}
  # Pythia rounds badly, so its engines also get balanced weights.
  - {name: balanced-q8_0, cache: q8_0, balance: true}
  - {name: balanced-q8_0-q5_1, cache: {keys: q8_0, values: q5_1}, balance: true}
  - {name: balanced-fp8, cache: fp8, balance: true}
  - {name: balanced-q5_1-q4_0, cache: {keys: q5_1, values: q4_0}, balance: true}
  - {name: balanced-int4_per_token_head, cache: int4_per_token_head, balance: true}
  # An eighth at the long context.
  - {name: fit3-echo-1792, cache: fit3, keep: 1792, evict: echo, recent: 32, sinks: 4}
scales:
  smollm2-135m: &model
    model: HuggingFaceTB/SmolLM2-135M
    context: 1024
    calibration_tokens: 4096
    tasks: wikitext
    variants:
      [released, q8_0, q8_0-q5_1, fp8, fit7, q5_1-q4_0, q4_0, int4_per_token_head, fit5-fit4,
       fit4-fit3, fit3-echo-400]
  smollm2-135m-instruct:
    <<: *model
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    tasks: conversations
  pythia-160m:
    <<: *model
    model: EleutherAI/pythia-160m
    variants:
      [released, q8_0, balanced-q8_0, balanced-q8_0-q5_1, balanced-fp8, fit7, balanced-q5_1-q4_0,
       balanced-int4_per_token_head, fit5-fit4, fit4-fit3, fit3-echo-400]
  granite-3.1-1b:
    <<: *model
    model: ibm-granite/granite-3.1-1b-a400m-instruct
  smollm2-135m-long:
    <<: *model
    context: 4096
    tasks: wikitext-long
    variants: [released, q4_0, fit4-fit3, fit3-echo-1792]
tasks:
  # Our formats and `echo` were designed on the test split's first windows, so these come later.
  wikitext:
    <<: &wikitext {corpus: wikitext-2/valid.txt, test: wikitext-2/test.txt}
    windows: [24, 27]
    tests:
      find: {retrieval: 1024, prompts: 2, <<: &keys {keys: 8, distractors: 0, chains: 0}}
  conversations:
    corpus: multi30k/val.jsonl
    test: multi30k/test.jsonl
    windows: [0, 3]
    tests:
      find: {retrieval: 1024, prompts: 2, <<: *keys}
  wikitext-long:
    <<: *wikitext
    windows: [6, 8]
    tests:
      find: {retrieval: 4096, prompts: 2, <<: *keys}
train: none
resources: {cpus: 1}
