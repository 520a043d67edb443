package link

import "github.com/gorxe/gorxe/gidtable"

func (s *Socket) excluded() []gidtable.Exclusion { return s.sys.watcher.Excluded() }
