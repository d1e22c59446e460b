"""A model split across machines, with each range of layers in a Ray actor.

The front: `cluster` keeps a `chain` of `member`s, which it finds through a `hub`, and calls over a `link`.
A worker: `joining` knocks at the front's `door`, and its actor is a `stage`.
Every link is `tls` with `certificates` that are made as it runs, and `calls` travel as the plain data of `codec`.
Only `node` and `relay` import Ray, and they are processes of their own, since Ray ends any process whose node dies.
"""
