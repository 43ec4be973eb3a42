"""The node side. It travels over the connection, and needs only Python 3.6's standard library.

The controller imports a function from here and passes it to `Node.call`, which runs it on the node.
So importing a module must be cheap and do nothing, and arguments and results must be what JSON
keeps as it is: no tuples, and only text as keys. One argument, or the result, may be bytes.
"""
