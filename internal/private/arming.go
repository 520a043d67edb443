package private

// Arming is the notification that a CQ has been asked for. The zero value is none.
type Arming struct{ solicited, next bool }

// Arm asks for a notification, as ibv_req_notify_cq does.
func (a *Arming) Arm(solicitedOnly bool) { a.solicited, a.next = true, a.next || !solicitedOnly }

// Fire reports whether a completion is to be notified, and if so disarms.
func (a *Arming) Fire(solicitedOrFailed bool) bool {
	fire := a.next || a.solicited && solicitedOrFailed
	if fire {
		*a = Arming{}
	}
	return fire
}
