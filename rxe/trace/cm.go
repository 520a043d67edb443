package trace

// Events of RDMA CM, named as the kernel's rdma_cma tracepoints. Each has the ID
// in Object, its addresses in Src and Dst, and Device once it has one.
//
// An ID also has [ObjectCreate], [ObjectLeak] and [ObjectDestroy]. The last comes
// when Close is called, with the connection's State before it, such as
// "ESTABLISHED" or "TIMEWAIT", and the QPN that it was connected with. The State is
// "LINGER" if a cm.Conn was closed, which leaves the manager to finish the teardown.
const (
	// CMIDAttach reports that the ID now belongs to a device.
	CMIDAttach Name = "cm_id_attach"
	// CMIDDestroy reports that Close was called, not that it returned.
	CMIDDestroy Name = "cm_id_destroy"
	// CMQPCreate has QPN.
	CMQPCreate Name = "cm_qp_create"
	// CMQPDestroy has QPN.
	CMQPDestroy Name = "cm_qp_destroy"

	// CMSendREQ has QPN.
	CMSendREQ Name = "cm_send_req"
	// CMSendREP has QPN.
	CMSendREP     Name = "cm_send_rep"
	CMSendRTU     Name = "cm_send_rtu"
	CMSendREJ     Name = "cm_send_rej"
	CMSendMRA     Name = "cm_send_mra"
	CMSendSIDRREQ Name = "cm_send_sidr_req"
	CMSendSIDRREP Name = "cm_send_sidr_rep"
	CMDisconnect  Name = "cm_disconnect"
	CMSentDREQ    Name = "cm_sent_dreq"
	CMSentDREP    Name = "cm_sent_drep"

	// CMReqHandler reports a request for the listener in Object. Status is
	// "REQ_RECEIVED" or "SIDR_REQ_RECEIVED".
	CMReqHandler Name = "cm_req_handler"
	// CMEventHandler precedes the delivery of an event to an ID's queue. Status is
	// the event's name, such as "DISCONNECTED", and Code its status, such as -110.
	// Detail is the event's number and status as the kernel prints them: "(10/-110)".
	CMEventHandler Name = "cm_event_handler"
	// CMEventDone follows the delivery, with the event's name in Status.
	CMEventDone Name = "cm_event_done"

	// CMAddOne and CMRemoveOne report that a manager gained or lost Device.
	// They have no other field.
	CMAddOne    Name = "cm_add_one"
	CMRemoveOne Name = "cm_remove_one"
)

// Events of the InfiniBand CM, named as the kernel's ib_cma tracepoints. Each has
// Device, LocalID and RemoteID. Those about a connection have its State before
// the step, and its ID in Object, if it has one.
const (
	ICMSendREQ     Name = "icm_send_req"
	ICMSendREP     Name = "icm_send_rep"
	ICMSendRTU     Name = "icm_send_rtu"
	ICMSendDREQ    Name = "icm_send_dreq"
	ICMSendDREP    Name = "icm_send_drep"
	ICMSendSIDRREQ Name = "icm_send_sidr_req"
	ICMSendSIDRREP Name = "icm_send_sidr_rep"
	// ICMSendREJ has the reason's name in Status and its number in Code.
	ICMSendREJ Name = "icm_send_rej"
	// ICMSendDupREQ and ICMSendDupREP report the answer to a repeated message.
	ICMSendDupREQ Name = "icm_send_dup_req"
	ICMSendDupREP Name = "icm_send_dup_rep"
	// ICMIssueREJ and ICMIssueDREP report an answer that no connection stands behind.
	ICMIssueREJ  Name = "icm_issue_rej"
	ICMIssueDREP Name = "icm_issue_drep"

	// ICMMADSendErr reports that a message failed to leave or was never answered.
	// Status is its completion status, and Detail the cause in words.
	ICMMADSendErr Name = "icm_mad_send_err"
	// ICMNoListenerErr reports a request for a port that nothing listens on.
	ICMNoListenerErr Name = "icm_no_listener_err"
	// ICMStaleConnErr reports a REP from a QP that is already connected.
	ICMStaleConnErr Name = "icm_staleconn_err"
	// ICMNoPrivErr reports a DREQ for an unknown connection.
	ICMNoPrivErr Name = "icm_no_priv_err"
	// ICMRemoteNoPrivErr reports a REP for an unknown connection.
	ICMRemoteNoPrivErr Name = "icm_remote_no_priv_err"
	// ICMInsertFailedErr reports a REP with an ID that its sender already uses.
	ICMInsertFailedErr Name = "icm_insert_failed_err"

	// The rest report a call or a message that does not fit the connection's State.
	ICMDREQSkipped       Name = "icm_dreq_skipped"
	ICMSendDREPErr       Name = "icm_send_drep_err"
	ICMSendREPErr        Name = "icm_send_rep_err"
	ICMSendRTUErr        Name = "icm_send_cm_rtu_err"
	ICMSendUnknownREJErr Name = "icm_send_unknown_rej_err"
	ICMEstablishErr      Name = "icm_establish_err"
	ICMREPUnknownErr     Name = "icm_rep_unknown_err"
	ICMDREQUnknownErr    Name = "icm_dreq_unknown_err"
	ICMREJUnknownErr     Name = "icm_rej_unknown_err"
	ICMMRAUnknownErr     Name = "icm_mra_unknown_err"
)
