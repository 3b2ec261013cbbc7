# WikiText-2 (Merity et al., 2016), with its own validation split.
dataset:
  source: Salesforce/wikitext
  subset: wikitext-2-raw-v1
  val_split: validation
