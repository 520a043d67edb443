// Seeded calls of librdmacm, valid and invalid. See differential.h.
#include "differential.h"
#include <net/if.h>
#include <poll.h>
#include <rdma/rdma_cma.h>

enum { port = 7471, max_ids = 6 };

static struct rdma_event_channel *channels[2];
static struct rdma_cm_id *ids[max_ids];
// stages has each ID's last step or event, so that a known difference can name it.
static const char *stages[max_ids];
static uint8_t private_data[255];

enum address { own4, own6, any4, any6, loop4, loop6, link6, unscoped6, wrong_scope6, mapped4, absent4, absent6, far4, far6,
	group4, other_group4, group6, no_family, unix_family, addresses };

static const char *const address_names[addresses] = {"own4", "own6", "any4", "any6", "loop4", "loop6", "link6", "unscoped6",
	"wrong_scope6", "mapped4", "absent4", "absent6", "far4", "far6", "group4", "other_group4", "group6", "no_family", "unix_family"};

union socket_address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
	struct sockaddr_storage room;
};

static union ibv_gid link_local;

static union socket_address address(enum address which, int number)
{
	const char *text[addresses] = {own_ipv4, own_ipv6, "0.0.0.0", "::", "127.0.0.1", "::1", [absent4] = "192.0.2.99", "2001:db8::99",
		"198.51.100.1", "2001:db8:1::1", "239.1.2.3", "239.1.2.4", "ff0e::1234"};
	union socket_address a = {.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(number)}};
	if (which >= no_family) {
		a.any.sa_family = which == no_family ? AF_UNSPEC : AF_UNIX;
	} else if (which == mapped4) {
		a.v6.sin6_addr.s6_addr16[5] = 0xffff;
		inet_pton(AF_INET, own_ipv4, &a.v6.sin6_addr.s6_addr32[3]);
	} else if (!text[which]) {
		memcpy(&a.v6.sin6_addr, &link_local, sizeof link_local);
		a.v6.sin6_scope_id = which == link6 ? if_nametoindex("eth0") : which == wrong_scope6 ? 999 : 0;
	} else if (inet_pton(AF_INET, text[which], &a.v4.sin_addr)) {
		a.any.sa_family = AF_INET;
	} else {
		inet_pton(AF_INET6, text[which], &a.v6.sin6_addr);
	}
	return a;
}

static void print_address(const char *key, const struct sockaddr *given)
{
	union socket_address a = {};
	memcpy(&a, given, given->sa_family == AF_INET ? sizeof a.v4 : sizeof a.v6);
	int number = ntohs(a.v4.sin_port);
	enum address which = 0;
	for (; which < addresses; which++) {
		union socket_address known = address(which, number);
		if (!memcmp(&a, &known, sizeof a))
			break;
	}
	printf(" %s=%s:", key, which < addresses ? address_names[which] : "other");
	printf(number >= 32768 ? "ephemeral" : "%d", number);
}

static void print_gid(const char *key, const union ibv_gid *gid)
{
	union socket_address a = {.v6.sin6_family = AF_INET6};
	memcpy(&a.v6.sin6_addr, gid, sizeof *gid);
	if (IN6_IS_ADDR_V4MAPPED(&a.v6.sin6_addr))
		a.v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = a.v6.sin6_addr.s6_addr32[3]};
	if (a.any.sa_family == AF_INET)
		memset(&a.v6.sin6_addr, 0, sizeof a.v6.sin6_addr);
	print_address(key, &a.any);
}

static void print_id(struct rdma_cm_id *id)
{
	printf(" device=%d", id->verbs != NULL);
	print_address("src", rdma_get_local_addr(id));
	print_address("dst", rdma_get_peer_addr(id));
}

static void print_path(const struct ibv_ah_attr *ah)
{
	print_gid("dgid", &ah->grh.dgid);
	printf(" global=%d port=%d hop_limit=%d class=%d", ah->is_global, ah->port_num, ah->grh.hop_limit, ah->grh.traffic_class);
}

static bool readable(int fd, int seconds) { return poll(&(struct pollfd){fd, POLLIN}, 1, seconds * 1000) == 1; }

static int index_of(struct rdma_cm_id *id)
{
	for (int i = 0; i < max_ids; i++)
		if (ids[i] == id)
			return i;
	return -1;
}

static bool is_datagram(struct rdma_cm_id *id) { return id->qp_type == IBV_QPT_UD; }

static void print_parameters(struct rdma_cm_event *e)
{
	struct rdma_conn_param *c = &e->param.conn;
	struct rdma_ud_param *ud = &e->param.ud;
	if (e->event != RDMA_CM_EVENT_MULTICAST_JOIN)
		printf(" data=%d/%x", c->private_data_len, checksum(c->private_data, c->private_data_len));
	if (!is_datagram(e->id)) {
		printf(" depths=%d/%d flow=%d retries=%d/%d srq=%d has_qp=%d", c->responder_resources, c->initiator_depth,
			c->flow_control, c->retry_count, c->rnr_retry_count, c->srq, c->qp_num != 0);
	} else if (ud->qp_num) {
		printf(" qkey=%#x", ud->qkey);
		print_path(&ud->ah_attr);
	}
}

// take_event prints the channel's next event, and reports whether that was one to compare.
static bool take_event(struct rdma_event_channel *channel)
{
	struct rdma_cm_event *e;
	if (rdma_get_cm_event(channel, &e)) {
		need(errno == EAGAIN);
		return false;
	}
	struct rdma_cm_id *id = e->id;
	bool timed = e->event == RDMA_CM_EVENT_TIMEWAIT_EXIT, request = e->event == RDMA_CM_EVENT_CONNECT_REQUEST;
	int i = index_of(request ? NULL : id);
	if (!timed) {
		const char *name = rdma_event_str(e->event) + strlen("RDMA_CM_EVENT_");
		printf("event -> %s id=%d status=%d", name, i, e->status);
		print_id(id);
		print_parameters(e);
		if (e->event == RDMA_CM_EVENT_ROUTE_RESOLVED) {
			struct ibv_sa_path_rec *p = id->route.path_rec;
			print_gid("sgid", &p->sgid);
			print_gid("dgid", &p->dgid);
			printf(" paths=%d mtu=%d hop_limit=%d class=%d life=%d pkey=%#x", id->route.num_paths, p->mtu, p->hop_limit,
				p->traffic_class, p->packet_life_time, p->pkey);
		}
		puts("");
		if (i >= 0)
			ids[i] = id, stages[i] = name;
	}
	rdma_ack_cm_event(e);
	if (i < 0)
		rdma_destroy_id(id);
	return !timed;
}

static void await_event(struct rdma_cm_id *id)
{
	do
		need(readable(id->channel->fd, patience));
	while (!take_event(id->channel));
}

static void step(struct rdma_cm_id *id, int result)
{
	struct rdma_cm_event *e;
	need(result == 0 && readable(id->channel->fd, patience) && rdma_get_cm_event(id->channel, &e) == 0);
	rdma_ack_cm_event(e);
}

// fence returns once all messages so far have been handled: a request for a port
// where nobody listens goes the same way, behind them.
static void fence(void)
{
	static struct rdma_event_channel *channel;
	struct rdma_cm_id *id;
	union socket_address to = address(own4, 9999);
	need((channel = channel ?: rdma_create_event_channel()) && rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0);
	step(id, rdma_resolve_addr(id, NULL, &to.any, patience * 1000));
	step(id, rdma_resolve_route(id, 1000));
	step(id, rdma_connect(id, &(struct rdma_conn_param){.qp_num = 0xabcdef}));
	rdma_destroy_id(id);
	await_idle();
}

// settle prints the events that the last call causes. librdmacm answers some as it takes them.
static void settle(void)
{
	for (bool more = true; more;) {
		more = false;
		fence();
		for (size_t i = 0; i < COUNT(channels); i++)
			while (readable(channels[i]->fd, 0))
				more |= take_event(channels[i]);
	}
	puts("event -> none");
}

static void start(void)
{
	struct ibv_context **devices = rdma_get_devices(NULL);
	need(devices && devices[0] && ibv_query_gid(devices[0], 1, 0, &link_local) == 0);
	for (size_t i = 0; i < COUNT(channels); i++)
		need((channels[i] = rdma_create_event_channel()) && fcntl(channels[i]->fd, F_SETFL, O_NONBLOCK) == 0);
	for (size_t i = 0; i < sizeof private_data; i++)
		private_data[i] = i + 1;
}

// begin starts the line of a call on an ID, and finish gives it its result.
#define begin(i, call, format, ...) printf(call " id=%d %s %s" format, i, is_datagram(ids[i]) ? "UD" : "RC", stages[i], ##__VA_ARGS__)

static bool finish(int i, int result, const char *stage)
{
	printf(" -> %s", outcome(result));
	if (result == 0 && stage) {
		stages[i] = stage;
		print_id(ids[i]);
	}
	puts("");
	return result == 0;
}

static void create(int i, int space)
{
	stages[i] = "new";
	printf("create_id %#x -> %s\n", space, outcome(rdma_create_id(channels[0], &ids[i], NULL, space)));
}

static void destroy(int i)
{
	begin(i, "destroy_id", "");
	if (ids[i]->qp)
		rdma_destroy_qp(ids[i]);
	finish(i, rdma_destroy_id(ids[i]), NULL);
	ids[i] = NULL;
}

static bool has_scope(enum address which) { return which == link6 || which == wrong_scope6; }

// renew replaces an ID after a call that named an interface has failed. Linux would tie later calls to it.
static void renew(int i)
{
	int space = ids[i]->ps;
	destroy(i);
	create(i, space);
}

static void bind_to(int i, enum address which, int number)
{
	union socket_address a = address(which, number);
	begin(i, "bind", " %s:%d", address_names[which], number);
	if (!finish(i, rdma_bind_addr(ids[i], &a.any), "bound") && !strcmp(stages[i], "new") && (which <= own6 || has_scope(which)))
		renew(i);
}

static void listen_on(int i)
{
	begin(i, "listen", "");
	finish(i, rdma_listen(ids[i], 8), "listening");
}

// resolve takes addresses as from for no source.
static void resolve(int i, enum address from, int from_port, enum address to)
{
	union socket_address src = address(from % addresses, from_port), dst = address(to, port);
	bool absent = to >= absent4;
	begin(i, "resolve_addr", " from=%s:%d to=%s", from < addresses ? address_names[from] : "none", from_port, address_names[to]);
	if (finish(i, rdma_resolve_addr(ids[i], from < addresses ? &src.any : NULL, &dst.any, absent ? 20 : patience * 1000), NULL))
		await_event(ids[i]);
	if (strcmp(stages[i], "ADDR_RESOLVED") && (has_scope(from) || has_scope(to)))
		renew(i);
}

static void resolve_route(int i, int timeout)
{
	if (!ids[i]->verbs) // librdmacm would crash
		return;
	begin(i, "resolve_route", " timeout=%d", timeout);
	if (finish(i, rdma_resolve_route(ids[i], timeout), NULL))
		await_event(ids[i]);
}

static void set_option(int i)
{
	int level = mostly(12, RDMA_OPTION_ID, RDMA_OPTION_IB, 2), name = mostly(12, below(4), 4, 100);
	bool flag = name == RDMA_OPTION_ID_REUSEADDR || name == RDMA_OPTION_ID_AFONLY;
	uint64_t value = flag ? any_of(0, 1, 1, 256) : mostly(12, any_of(0, 16, 20, 31), 32);
	int size = mostly(10, flag ? 4 : 1, 0, 1, 4, 8);
	begin(i, "set_option", " level=%d name=%d size=%d value=%lu", level, name, size, value);
	finish(i, rdma_set_option(ids[i], level, name, &value, size), NULL);
}

static void create_qp(int i)
{
	struct ibv_qp_init_attr attr = {.qp_type = ids[i]->qp_type, .cap = {4, 4, 1, 1}};
	if (ids[i]->qp || !ids[i]->verbs)
		return;
	begin(i, "create_qp", "");
	finish(i, rdma_create_qp(ids[i], NULL, &attr), NULL);
}

static void print_attributes(const struct ibv_qp_attr *a)
{
	printf(" state=%d access=%#x qkey=%#x mtu=%d timeout=%d retries=%d/%d rnr_timer=%d", a->qp_state, a->qp_access_flags,
		a->qkey, a->path_mtu, a->timeout, a->retry_cnt, a->rnr_retry, a->min_rnr_timer);
	printf(" rd_atomic=%d dest_rd_atomic=%d", a->max_rd_atomic, a->max_dest_rd_atomic);
}

static void init_qp_attr(int i)
{
	struct ibv_qp_attr attr = {.qp_state = mostly(4, 1 + below(3), 0, 4, 6, 7)};
	int mask;
	begin(i, "init_qp_attr", " state=%d", attr.qp_state);
	int result = rdma_init_qp_attr(ids[i], &attr, &mask);
	printf(" -> %s", outcome(result));
	if (result == 0) {
		printf(" mask=%#x", mask);
		print_attributes(&attr);
		if (mask & IBV_QP_AV)
			print_path(&attr.ah_attr);
	}
	puts("");
}

static void query_qp(int i)
{
	struct ibv_qp_attr attr;
	if (!ids[i]->qp)
		return;
	need(ibv_query_qp(ids[i]->qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){}) == 0);
	begin(i, "query_qp", " -> ok");
	print_attributes(&attr);
	puts("");
}

static struct rdma_conn_param parameters(int i, int data_size)
{
	static int fake_qp = 0x100000;
	struct rdma_conn_param p = {private_data, data_size, mostly(8, 2, 0, 1, 128, 129, 255), mostly(8, 4, 0, 1, 128, 129, 255), below(2),
		any_of(0, 5, 7, 9), any_of(0, 5, 7, 9), below(2), fake_qp += 16};
	printf(" qp=%d data=%d depths=%d/%d retries=%d/%d", ids[i]->qp != NULL, data_size, p.responder_resources, p.initiator_depth,
		p.retry_count, p.rnr_retry_count);
	return p;
}

static void connect_to_peer(int i)
{
	begin(i, "connect", "");
	struct rdma_conn_param p = parameters(i, mostly(4, 8, 0, 56, 57, 180, 181, 255));
	finish(i, rdma_connect(ids[i], &p), "connecting");
}

// awaits_answer guards the calls that can reject. Linux goes on repeating an unanswered
// message after a reject, and the ID's destruction waits a minute for that.
static bool awaits_answer(int i) { return !is_datagram(ids[i]) && (!strcmp(stages[i], "connecting") || !strcmp(stages[i], "accepted")); }

static void accept_peer(int i)
{
	if (awaits_answer(i))
		return;
	begin(i, "accept", "");
	struct rdma_conn_param p = parameters(i, mostly(3, 8, 0, 136, 137, 196, 197, 255));
	finish(i, rdma_accept(ids[i], &p), "accepted");
}

static void reject_peer(int i)
{
	int size = any_of(0, 8, 136, 137, 148, 149);
	if (awaits_answer(i))
		return;
	begin(i, "reject", " data=%d", size);
	finish(i, rdma_reject(ids[i], private_data, size), "rejecting");
}

static void establish(int i)
{
	if (awaits_answer(i) || is_datagram(ids[i]))
		return;
	begin(i, "establish", " qp=%d", ids[i]->qp != NULL);
	finish(i, rdma_establish(ids[i]), "ESTABLISHED");
}

static void disconnect(int i)
{
	begin(i, "disconnect", "");
	finish(i, rdma_disconnect(ids[i]), NULL);
}

static void notify(int i)
{
	int event = mostly(4, IBV_EVENT_COMM_EST, IBV_EVENT_QP_FATAL);
	begin(i, "notify", " event=%d", event);
	finish(i, rdma_notify(ids[i], event), NULL);
}

static void migrate(int i)
{
	int to = below(COUNT(channels));
	begin(i, "migrate_id", " channel=%d", to);
	finish(i, rdma_migrate_id(ids[i], channels[to]), NULL);
}

// through_other_channel sends an ID's command on a channel that does not have it.
static void through_other_channel(int i)
{
	struct rdma_event_channel *own = ids[i]->channel;
	ids[i]->channel = channels[own == channels[0]];
	begin(i, "listen_on_other_channel", "");
	finish(i, rdma_listen(ids[i], 1), NULL);
	ids[i]->channel = own;
}

static enum address local_address(void) { return one_in(3) ? below(addresses) : any_of(own4, own6, any4, any6, loop4, link6); }
static int local_port(void) { return any_of(0, 0, port, port, port, port + 1, 1023, 1024); }

// binding has a few IDs compete for addresses and ports.
static void binding(void)
{
	start();
	for (int n = 0; n < 24; n++) {
		int i = below(3);
		if (!ids[i])
			create(i, mostly(8, RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IPOIB, RDMA_PS_IB, 0x999));
		if (!ids[i])
			continue;
		if (one_in(2)) {
			enum address which = local_address();
			bind_to(i, which, local_port());
		} else {
			(void (*[])(int)){set_option, set_option, listen_on, destroy, destroy, init_qp_attr}[below(6)](i);
		}
	}
}

// resolving looks for good and bad destinations from good and bad sources.
static void resolving(void)
{
	start();
	create(0, RDMA_PS_TCP);
	if (one_in(4))
		bind_to(0, local_address(), 0);
	for (int n = 0; n < 2; n++) {
		enum address from = one_in(3) ? local_address() : addresses, to = one_in(2) ? any_of(own4, own6, link6, absent4, absent6, far4, far6, no_family) : below(group4);
		resolve(0, from, from < addresses ? local_port() : 0, to);
		resolve_route(0, mostly(6, 1000, 0));
	}
}

// advance takes the step that a correct program would take next.
static void advance(int i)
{
	if (!strcmp(stages[i], "ROUTE_RESOLVED"))
		connect_to_peer(i);
	else if (!strcmp(stages[i], "CONNECT_REQUEST"))
		one_in(2) ? create_qp(i) : (void)0, one_in(5) ? reject_peer(i) : accept_peer(i);
	else if (!strcmp(stages[i], "CONNECT_RESPONSE"))
		establish(i);
	else
		query_qp(i), one_in(4) ? notify(i) : disconnect(i);
}

// handshake connects to a listener, with wrong calls among the right ones.
static void handshake(void)
{
	static void (*const calls[])(int) = {connect_to_peer, accept_peer, reject_peer, establish, disconnect, notify, init_qp_attr,
		init_qp_attr, query_qp, set_option, listen_on, migrate, through_other_channel, destroy};
	int space = mostly(4, RDMA_PS_TCP, RDMA_PS_UDP);
	enum address to = any_of(own4, own4, own6, link6);
	start();
	for (int i = 0; i < 2; i++) {
		create(i, space);
		if (one_in(3))
			set_option(i);
	}
	if (seed % 4 == 0) // the listener's requests do not inherit this
		printf("set_ack_timeout -> %s\n", outcome(rdma_set_option(ids[0], RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){22}, 1)));
	bind_to(0, mostly(3, to, any4, any6, own4), port);
	listen_on(0);
	resolve(1, addresses, 0, to);
	resolve_route(1, 1000);
	if (one_in(2))
		create_qp(1);
	for (int n = 0; n < 12; n++) {
		int i = mostly(10, n ? 1 + below(2) : 1, 0);
		if (!ids[i] || !ids[i]->verbs) // most calls would crash in librdmacm
			continue;
		one_in(3) ? calls[below(COUNT(calls))](i) : advance(i);
		settle();
	}
	create(max_ids - 1, space);
	bind_to(max_ids - 1, to, port);
}

static void multicast(void)
{
	start();
	create(0, mostly(6, RDMA_PS_UDP, RDMA_PS_TCP, RDMA_PS_IPOIB));
	bind_to(0, mostly(4, own4, any4, own6), 0);
	if (one_in(2))
		create_qp(0);
	for (int n = 0; n < 5; n++) {
		enum address which = mostly(3, group4, other_group4, other_group4, group6, any4, no_family);
		union socket_address group = address(which, 0);
		if (one_in(3)) {
			begin(0, "leave_multicast", " %s", address_names[which]);
			finish(0, rdma_leave_multicast(ids[0], &group.any), NULL);
			continue;
		}
		begin(0, "join_multicast", " %s", address_names[which]);
		if (finish(0, rdma_join_multicast(ids[0], &group.any, NULL), NULL))
			await_event(ids[0]);
	}
}

static void use_inherited_channel(void)
{
	listen_on(0);
	create(1, RDMA_PS_TCP);
	printf("get_cm_event -> %s\n", outcome(rdma_get_cm_event(channels[0], &(struct rdma_cm_event *){NULL})));
	need(channels[0] = rdma_create_event_channel());
	create(2, RDMA_PS_TCP);
}

// forked has a child use its parent's channel, and then one of its own.
static void forked(void)
{
	start();
	create(0, RDMA_PS_TCP);
	in_child(use_inherited_channel);
	bind_to(0, own4, port);
}

// privileged takes a low port, and then loses the right to its channel with its capabilities.
static void privileged(void)
{
	start();
	create(0, RDMA_PS_TCP);
	bind_to(0, own4, 1023);
	drop_capabilities();
	use_inherited_channel();
	bind_to(2, own4, 1022);
}

int main(int argc, char **argv)
{
	static const struct scenario all[] = {
		{"binding", binding, 30}, {"resolving", resolving, 70}, {"handshake", handshake, 60}, {"multicast", multicast, 15},
		{"forked", forked, 1}, {"privileged", privileged, 1, true},
	};
	return run_scenarios(all, COUNT(all), argc, argv);
}
