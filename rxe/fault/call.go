package fault

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/internal/inject"
)

// The calls that reach the device. Those of idCalls are about a CM ID that has addresses.
var (
	verbsCalls = strings.Fields(`ibv_open_device ibv_query_device ibv_query_port ibv_query_gid ibv_query_gid_table
		ibv_alloc_pd ibv_dealloc_pd ibv_reg_mr ibv_rereg_mr ibv_advise_mr ibv_dereg_mr ibv_alloc_mw ibv_dealloc_mw
		ibv_create_comp_channel ibv_create_cq ibv_resize_cq ibv_req_notify_cq ibv_destroy_cq
		ibv_create_qp ibv_modify_qp ibv_query_qp ibv_destroy_qp ibv_attach_mcast ibv_detach_mcast
		ibv_create_srq ibv_modify_srq ibv_query_srq ibv_destroy_srq ibv_create_ah ibv_destroy_ah`)
	channelCalls = strings.Fields(`rdma_get_cm_event rdma_create_id rdma_leave_multicast`)
	idCalls      = strings.Fields(`rdma_bind_addr rdma_resolve_addr rdma_resolve_route rdma_listen rdma_connect rdma_accept
		rdma_establish rdma_reject rdma_disconnect rdma_init_qp_attr rdma_set_option rdma_notify rdma_join_multicast
		rdma_migrate_id rdma_write_cm_event rdma_destroy_id`)
	allCalls = slices.Concat(verbsCalls, channelCalls, idCalls)
)

// libraryCalls says why other well-known calls cannot fail, by the start of their names.
var libraryCalls = []struct{ prefixes, why string }{
	{"ibv_post_ ibv_wr_ rdma_post_ ibv_bind_mw", "only writes to a ring in the program's memory; to fail its requests, use qp-error or drop"},
	{"ibv_poll_cq ibv_start_poll ibv_next_poll", "only reads a ring in the program's memory; for failed completions, use qp-error or drop"},
	{"ibv_get_cq_event ibv_get_async_event", "only reads a descriptor"},
	{"ibv_close_device ibv_destroy_comp_channel rdma_destroy_event_channel", "only closes a descriptor"},
	{"rdma_create_event_channel", "only opens a file, whose error the library replaces; fail rdma_create_id instead"},
	{"ibv_ack_ rdma_ack_ ibv_get_device ibv_free_ ibv_fork_init ibv_query_pkey rdma_getaddrinfo", "is answered by the library"},
	{"rdma_create_qp rdma_destroy_qp rdma_create_srq rdma_create_ep rdma_destroy_ep rdma_get_request rdma_reg_ rdma_dereg_mr",
		"is made of other calls, such as ibv_create_qp or ibv_reg_mr; name one of those"},
}

// errnos has the errors that a call may get. The libraries repeat a call after EINTR, and
// take ENOTTY and EPROTONOSUPPORT to mean an old kernel, so a program would never see those.
var errnos = map[string]syscall.Errno{
	"E2BIG": syscall.E2BIG, "EACCES": syscall.EACCES, "EADDRINUSE": syscall.EADDRINUSE, "EADDRNOTAVAIL": syscall.EADDRNOTAVAIL,
	"EAFNOSUPPORT": syscall.EAFNOSUPPORT, "EAGAIN": syscall.EAGAIN, "EALREADY": syscall.EALREADY, "EBADF": syscall.EBADF,
	"EBUSY": syscall.EBUSY, "ECONNABORTED": syscall.ECONNABORTED, "ECONNREFUSED": syscall.ECONNREFUSED,
	"ECONNRESET": syscall.ECONNRESET, "EDQUOT": syscall.EDQUOT, "EEXIST": syscall.EEXIST, "EFAULT": syscall.EFAULT,
	"EHOSTUNREACH": syscall.EHOSTUNREACH, "EINVAL": syscall.EINVAL, "EIO": syscall.EIO, "EISCONN": syscall.EISCONN,
	"EMFILE": syscall.EMFILE, "EMSGSIZE": syscall.EMSGSIZE, "ENETDOWN": syscall.ENETDOWN, "ENETUNREACH": syscall.ENETUNREACH,
	"ENFILE": syscall.ENFILE, "ENOBUFS": syscall.ENOBUFS, "ENODATA": syscall.ENODATA, "ENODEV": syscall.ENODEV,
	"ENOENT": syscall.ENOENT, "ENOMEM": syscall.ENOMEM, "ENOSPC": syscall.ENOSPC, "ENOSYS": syscall.ENOSYS,
	"ENOTCONN": syscall.ENOTCONN, "ENXIO": syscall.ENXIO, "EOPNOTSUPP": syscall.EOPNOTSUPP, "EOVERFLOW": syscall.EOVERFLOW,
	"EPERM": syscall.EPERM, "EPROTO": syscall.EPROTO, "ERANGE": syscall.ERANGE, "ETIMEDOUT": syscall.ETIMEDOUT,
}

func errnoName(errno syscall.Errno) string {
	for name, e := range errnos {
		if e == errno {
			return name
		}
	}
	return ""
}

func errnoChoices() string {
	return "choose from " + strings.Join(slices.Sorted(maps.Keys(errnos)), ", ")
}
func callChoices() string { return "choose from " + strings.Join(allCalls, ", ") }

func (r *Rule) setErrno(value string) error {
	switch r.Errno = errnos[strings.ToUpper(value)]; {
	case r.Errno != 0:
		return nil
	case value == "eintr" || value == "enotty" || value == "eprotonosupport":
		return errors.New("the libraries would try again, and the program never see that error; " + errnoChoices())
	}
	return errors.New("that is no error of a call; " + errnoChoices())
}

// setCall takes a variant, such as ibv_create_qp_ex, as the call itself: the device cannot tell them apart.
func (r *Rule) setCall(value string) error {
	r.Call = value
	for _, variant := range []string{"_ex", "_iova", "_iova2"} {
		if name, _ := strings.CutSuffix(value, variant); slices.Contains(allCalls, name) {
			r.Call = name
		}
	}
	return checkCall(r.Call)
}

func checkCall(name string) error {
	if slices.Contains(allCalls, name) {
		return nil
	}
	for _, c := range libraryCalls {
		for prefix := range strings.FieldsSeq(c.prefixes) {
			if strings.HasPrefix(name, prefix) {
				return fmt.Errorf("%s never reaches the device, as it %s. Otherwise %s", name, c.why, callChoices())
			}
		}
	}
	return fmt.Errorf("%q is no call that reaches the device; %s", name, callChoices())
}

// checkFail returns what is wrong with the fields that are for [Fail], or that are not.
func (r Rule) checkFail() error {
	switch {
	case r.Action != Fail && (r.Call != "" || r.Errno != 0):
		return errors.New("call and errno are only for fail")
	case r.Action != Fail:
		return nil
	case r.Call == "":
		return errors.New("fail needs a call, as in call=ibv_reg_mr; " + callChoices())
	case checkCall(r.Call) != nil:
		return fmt.Errorf("call: %w", checkCall(r.Call))
	case errnoName(r.Errno) == "":
		return errors.New("fail needs an error, as in errno=ENOMEM; " + errnoChoices())
	case r.Call == "rdma_get_cm_event" && r.Errno == syscall.EAGAIN:
		return errors.New("to rdma_get_cm_event, EAGAIN means only that it must wait; choose another errno")
	case r.QP != 0 || r.selectsTraffic():
		return errors.New("dir, qp, op, psn and round select packets, and fail selects calls; use nth, skip, count or rate")
	case (r.Peer.IsValid() || r.Port != 0) && !slices.Contains(idCalls, r.Call):
		return fmt.Errorf("%s has no peer or port; those go with %s", r.Call, strings.Join(idCalls, ", "))
	}
	return nil
}

// callJudge is a link as [inject.Calls].
type callJudge Link

func (j *callJudge) Watches(name string) bool {
	names := j.watched.Load()
	return names != nil && slices.Contains(*names, name)
}

// Judge shows the call to every rule. The oldest that hits it gives the error.
func (j *callJudge) Judge(c inject.Call) (failure inject.Failure) {
	l := (*Link)(j)
	var calls []func()
	l.mu.Lock()
	now := time.Now()
	for _, r := range l.rules {
		if r.Action != Fail || r.Call != c.Name || !r.applies(now) || !l.selectsEndLocked(r, plain(c.Peer), c.Ports) || !r.draw(0) {
			continue
		}
		if calls = r.noteHit(calls); failure.Errno == 0 {
			failure = inject.Failure{Errno: r.Errno, Rule: r.String()}
		}
	}
	l.watchCallsLocked(now)
	l.mu.Unlock()
	run(calls)
	return failure
}

// watchCallsLocked tells the engines if the calls that can fail have changed.
func (l *Link) watchCallsLocked(now time.Time) {
	var names []string
	for _, r := range l.rules {
		if r.Action == Fail && !r.spent(now) && !slices.Contains(names, r.Call) {
			names = append(names, r.Call)
		}
	}
	if old := l.watched.Swap(&names); old == nil && names != nil || old != nil && !slices.Equal(*old, names) {
		l.askEnginesLocked(func(e engines) { e.WatchCalls(e.ctx, names) })
	}
}
