"""Splits a model across machines, with each range of layers in a Ray actor.

On the front, `front` starts Ray, and `runner` keeps a pipeline of `remote_stages`, one for each `member` with layers.
It finds their nodes through `node_sources`, and calls them over an `actor_link`. On a worker, `joining` passes the
front's `admission`, and the actor is a `stage`.
Every link is `tls` with `certificates` that are made as it runs, and `calls` travel as the plain data of `codec`.
Only `node` and `ray_driver` import Ray. They are processes of their own, since Ray ends any process whose node dies.
"""
