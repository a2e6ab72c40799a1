package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
)

// retryTopicDelay is the time that brokers get to register a new retry topic.
const retryTopicDelay = 300 * time.Millisecond

type consumerCommand struct {
	header
	Consumer string `json:"consumer"`
}

type startConsumerCommand struct {
	consumerCommand
	clientOptions
	Topic             string `json:"topic"`
	Tags              string `json:"tags"`
	SQL               string `json:"sql"`
	From              string `json:"from"`
	Orderly           bool   `json:"orderly"`
	Broadcast         bool   `json:"broadcast"`
	Strategy          string `json:"strategy"`
	MaxReconsumeTimes *int32 `json:"max_reconsume_times"`
	FailFirst         int32  `json:"fail_first"`
}

type pushConsumer struct {
	client rocketmq.PushConsumer
	// A closure, because the client's running info has a type that cannot be named outside it.
	assigned func() []queue
}

var startPositions = map[string]consumer.ConsumeFromWhere{
	"first": consumer.ConsumeFromFirstOffset,
	"last":  consumer.ConsumeFromLastOffset,
}

var strategies = map[string]consumer.AllocateStrategy{
	"average": consumer.AllocateByAveragely,
	"circle":  consumer.AllocateByAveragelyCircle,
}

func (c startConsumerCommand) options() ([]consumer.Option, error) {
	from, known := startPositions[cmp.Or(c.From, "first")]
	if !known {
		return nil, fmt.Errorf("unknown start position %s", c.From)
	}
	strategy, known := strategies[cmp.Or(c.Strategy, "average")]
	if !known {
		return nil, fmt.Errorf("unknown strategy %s", c.Strategy)
	}
	model := consumer.Clustering
	if c.Broadcast {
		model = consumer.BroadCasting
	}
	options := []consumer.Option{
		consumer.WithGroupName(c.Group),
		consumer.WithNamespace(c.Namespace),
		consumer.WithCredentials(c.credentials()),
		consumer.WithConsumeFromWhere(from),
		consumer.WithStrategy(strategy),
		consumer.WithConsumerModel(model),
		consumer.WithConsumerOrder(c.Orderly),
	}
	if c.MaxReconsumeTimes != nil {
		options = append(options, consumer.WithMaxReconsumeTimes(*c.MaxReconsumeTimes))
	}
	return options, nil
}

func (c startConsumerCommand) selector() consumer.MessageSelector {
	if c.SQL != "" {
		return consumer.MessageSelector{Type: consumer.SQL92, Expression: c.SQL}
	}
	return consumer.MessageSelector{Type: consumer.TAG, Expression: cmp.Or(c.Tags, "*")}
}

// handle reports one delivery, then fails or accepts it.
func (c startConsumerCommand) handle(out *output, message *primitive.MessageExt) consumer.ConsumeResult {
	failed := message.ReconsumeTimes < c.FailFirst
	event := describe(message)
	event["event"] = "received"
	event["consumer"] = c.Consumer
	event["failed"] = failed
	event["received_at_ms"] = time.Now().UnixMilli()
	out.write(event)
	switch {
	case !failed:
		return consumer.ConsumeSuccess
	case c.Orderly:
		return consumer.SuspendCurrentQueueAMoment
	default:
		return consumer.ConsumeRetryLater
	}
}

func (p *peer) startConsumer(c startConsumerCommand) (any, error) {
	if p.consumers[c.Consumer] != nil {
		return nil, fmt.Errorf("consumer %s is already running", c.Consumer)
	}
	options, err := c.options()
	if err != nil {
		return nil, err
	}
	instance := newInstance()
	client, err := consumer.NewPushConsumer(
		append(options, consumer.WithNsResolver(p.resolver()), consumer.WithInstance(instance))...)
	if err != nil {
		return nil, err
	}
	err = client.Subscribe(c.Topic, c.selector(),
		func(_ context.Context, messages ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
			// The client's batch size is left at 1.
			return c.handle(p.out, messages[0]), nil
		})
	if err != nil {
		return nil, err
	}
	if err := client.Start(); err != nil {
		return nil, err
	}
	// The first heartbeat creates the retry topic, which the client would notice only 40 s later.
	// Starting again just refreshes routes, heartbeats and rebalances.
	time.Sleep(retryTopicDelay)
	if err := client.Start(); err != nil {
		return nil, errors.Join(err, client.Shutdown())
	}

	fullTopic := c.Topic
	if c.Namespace != "" {
		fullTopic = c.Namespace + "%" + c.Topic
	}
	p.consumers[c.Consumer] = &pushConsumer{client: client, assigned: func() []queue {
		queues := []queue{}
		for q, state := range client.GetConsumerRunningInfo(false).MQTable {
			if q.Topic == fullTopic && !state.Dropped {
				queues = append(queues, queueOf(&q))
			}
		}
		return queues
	}}
	return map[string]string{"instance": instance}, nil
}

func (p *peer) consumer(name string) (*pushConsumer, error) {
	if running := p.consumers[name]; running != nil {
		return running, nil
	}
	return nil, fmt.Errorf("no consumer named %s", name)
}

func (p *peer) stopConsumer(c consumerCommand) (any, error) {
	running, err := p.consumer(c.Consumer)
	if err != nil {
		return nil, err
	}
	delete(p.consumers, c.Consumer)
	return true, running.client.Shutdown()
}

func (p *peer) assigned(c consumerCommand) (any, error) {
	running, err := p.consumer(c.Consumer)
	if err != nil {
		return nil, err
	}
	queues := running.assigned()
	slices.SortFunc(queues, func(a, b queue) int {
		return cmp.Or(cmp.Compare(a.Broker, b.Broker), cmp.Compare(a.Queue, b.Queue))
	})
	return queues, nil
}
