"""Runs rdma-core's pyverbs tests, as Debian ships them beside this Python.

Prints "RESULT NAME OUTCOME" for each test, and tracebacks on standard error.
"""
import argparse
import gzip
import os
import pathlib
import random
import sys
import tempfile
import unittest


def unpack(to):
    to.mkdir()
    for path in pathlib.Path(sys.prefix, 'share/doc/rdma-core/tests').glob('*.py*'):
        if not path.name.startswith(('test_mlx5', 'test_efa', 'test_cuda')):
            text = gzip.decompress(path.read_bytes()) if path.suffix == '.gz' else path.read_bytes()
            (to / path.name.removesuffix('.gz')).write_bytes(text)


def use_interface(name):
    from tests.base import RDMATestCase

    def addresses(self, dev, port, index):
        self.args.append([dev, port, index, *self.get_ip_mac_address(name)])
    RDMATestCase._get_ip_mac = addresses


def report(name, outcome):
    print('RESULT', name.removeprefix('tests.'), ' '.join(outcome.split()), flush=True)


class Result(unittest.TestResult):
    def startTest(self, test):
        super().startTest(test)
        random.seed(test.id())

    def addSuccess(self, test):
        report(test.id(), 'pass')

    def addSkip(self, test, reason):
        report(test.id(), 'skip: ' + reason)

    def addError(self, test, err):
        print(self._exc_info_to_string(err, test), file=sys.stderr, flush=True)
        report(test.id(), f'fail: {err[1]!r}')

    addFailure = addError

    def addSubTest(self, test, subtest, err):
        if err:
            self.addError(test, err)


def run_in_child(name):
    """pyverbs 56 can crash while it collects what earlier tests left, on the kernel too."""
    child = os.fork()
    if child == 0:
        unittest.defaultTestLoader.loadTestsFromName(name).run(Result())
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status != 0:
        report(name, f'fail: the process ended with status {status}')


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument('--interface', help="for the CM tests: the kernel's rxe does not show it in sysfs, where 44 looks")
    flags.add_argument('names', nargs='*', help='modules, such as test_odp, or MODULE.CLASS.TEST; by default all modules')
    args = flags.parse_args()
    del sys.argv[1:]
    with tempfile.TemporaryDirectory() as root:
        unpack(pathlib.Path(root, 'tests'))
        sys.path[:0] = [root, root + '/tests']
        from args_parser import parser
        parser.parse_args()
        import tests
        if args.interface:
            use_interface(args.interface)
        for name in ['tests.' + name for name in args.names] or [m.__name__ for m in tests.__test_modules__]:
            run_in_child(name)


main()
