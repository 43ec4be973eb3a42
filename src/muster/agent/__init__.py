"""The node side. It travels over the connection, and needs only Python 3.6's standard library.

The controller calls any public function here as `module.function`, so a new ability is a new
module. Modules import each other relatively, because on a node the package has another name.
"""
