"""What `import xgboost` finds in a child process, once its parent has called `install`."""

from gradwood.xgb import install

install()  # which replaces this module in sys.modules
