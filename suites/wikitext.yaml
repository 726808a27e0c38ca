# WikiText-2 (Merity et al., 2016) with GPT-2's tokenizer, both from the hub.
name: wikitext
variants: [mha, q-k=v, mqa]
seeds: [0, 1]
scales:
  tiny: {layers: 2, width: 64, heads: 4, context: 128}
tasks:
  wikitext:
    corpus: "hf:Salesforce/wikitext:wikitext-2-raw-v1"
    validation: "hf:Salesforce/wikitext:wikitext-2-raw-v1"
    test: "hf:Salesforce/wikitext:wikitext-2-raw-v1"
    tokenizer: openai-community/gpt2
train: {tokens: 200000, batch: 4, lr: 5e-3}
