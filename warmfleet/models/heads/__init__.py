"""Prediction heads: which one a model gets, its weights, and its place in the pool's blocks.

A head is one more layer, which guesses the token after next. For each token it takes the token's
embedding, and the *state* that the model had at the token before. Its own output is the state for
its next guess. Two kinds are known:

- MTP ships inside the checkpoint. Its state is the model's last one, after the final norm. A matrix
  joins embedding and state, a layer of the model's own kind follows, and then the model's logits.
  In a model of several streams (DeepSeek V4), the state is all of them as the last layer left them.
- EAGLE-3 is a checkpoint of its own. Its state is made from the streams that enter a few of the
  model's layers, which are its *taps*. It has its own logits, for a part of the vocabulary.

Either is opened as a model of one layer, whose tensors have the usual names. So a family's `build`
and a device's builder serve for it as they are.
"""
