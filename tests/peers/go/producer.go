package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

type producerCommand struct {
	header
	Producer string `json:"producer"`
}

type startProducerCommand struct {
	producerCommand
	clientOptions
}

type sendCommand struct {
	producerCommand
	Topic    string     `json:"topic"`
	Messages []outgoing `json:"messages"`
	Batch    bool       `json:"batch"`
	Mode     string     `json:"mode"`
	To       *queue     `json:"to"`
}

type receipt struct {
	queue
	Offset      int64  `json:"offset"`
	MsgID       string `json:"msg_id"`
	OffsetMsgID string `json:"offset_msg_id"`
	Status      string `json:"status"`
}

// statusNames are Java's, so that tests read both peers alike.
var statusNames = map[primitive.SendStatus]string{
	primitive.SendOK:                "SEND_OK",
	primitive.SendFlushDiskTimeout:  "FLUSH_DISK_TIMEOUT",
	primitive.SendFlushSlaveTimeout: "FLUSH_SLAVE_TIMEOUT",
	primitive.SendSlaveNotAvailable: "SLAVE_NOT_AVAILABLE",
}

// givenOrNext picks the queue that a message names, and otherwise takes turns.
type givenOrNext struct {
	next producer.QueueSelector
}

func (s givenOrNext) Select(m *primitive.Message, queues []*primitive.MessageQueue, lastBroker string) *primitive.MessageQueue {
	if m.Queue == nil {
		return s.next.Select(m, queues, lastBroker)
	}
	// By now the topic has its namespace.
	return &primitive.MessageQueue{Topic: m.Topic, BrokerName: m.Queue.BrokerName, QueueId: m.Queue.QueueId}
}

func (p *peer) startProducer(c startProducerCommand) (any, error) {
	if p.producers[c.Producer] != nil {
		return nil, fmt.Errorf("producer %s is already running", c.Producer)
	}
	if c.Group == "" {
		c.Group = c.Producer
	}
	instance := newInstance()
	client, err := rocketmq.NewProducer(
		producer.WithNsResolver(p.resolver()),
		producer.WithGroupName(c.Group),
		producer.WithNamespace(c.Namespace),
		producer.WithInstanceName(instance),
		producer.WithCredentials(c.credentials()),
		producer.WithSendMsgTimeout(10*time.Second),
		producer.WithQueueSelector(givenOrNext{producer.NewRoundRobinQueueSelector()}),
	)
	if err != nil {
		return nil, err
	}
	if err := client.Start(); err != nil {
		return nil, err
	}
	p.producers[c.Producer] = client
	return map[string]string{"instance": instance}, nil
}

func (p *peer) producer(name string) (rocketmq.Producer, error) {
	if client := p.producers[name]; client != nil {
		return client, nil
	}
	return nil, fmt.Errorf("no producer named %s", name)
}

func (p *peer) stopProducer(c producerCommand) (any, error) {
	client, err := p.producer(c.Producer)
	if err != nil {
		return nil, err
	}
	delete(p.producers, c.Producer)
	return true, client.Shutdown()
}

func (p *peer) send(c sendCommand) (any, error) {
	client, err := p.producer(c.Producer)
	if err != nil {
		return nil, err
	}
	var messages []*primitive.Message
	for _, o := range c.Messages {
		if o.To == nil || c.Batch {
			o.To = c.To
		}
		messages = append(messages, o.message(c.Topic))
	}
	if c.Batch {
		return sendRequest(client, c.Mode, messages...)
	}
	receipts := []receipt{}
	for _, message := range messages {
		sent, err := sendRequest(client, c.Mode, message)
		if err != nil {
			return nil, err
		}
		receipts = append(receipts, sent...)
	}
	return receipts, nil
}

func sendAsync(client rocketmq.Producer, messages []*primitive.Message) (*primitive.SendResult, error) {
	var result *primitive.SendResult
	ended := make(chan error, 1)
	callback := func(_ context.Context, sent *primitive.SendResult, err error) {
		result = sent
		ended <- err
	}
	err := client.SendAsync(context.Background(), callback, messages...)
	if err == nil {
		err = <-ended
	}
	return result, err
}

// sendRequest sends the messages in one request and, unless it is oneway, gives a receipt for each.
func sendRequest(client rocketmq.Producer, mode string, messages ...*primitive.Message) ([]receipt, error) {
	if len(messages) == 0 {
		return nil, errors.New("a batch needs a message")
	}
	var result *primitive.SendResult
	var err error
	switch mode {
	case "", "sync":
		result, err = client.SendSync(context.Background(), messages...)
	case "async":
		result, err = sendAsync(client, messages)
	case "oneway":
		return []receipt{}, client.SendOneWay(context.Background(), messages...)
	default:
		err = fmt.Errorf("unknown mode %s", mode)
	}
	if err != nil {
		return nil, err
	}
	offsetIDs := strings.Split(result.OffsetMsgID, ",")
	if len(offsetIDs) != len(messages) {
		return nil, fmt.Errorf("%d messages got %d offset ids", len(messages), len(offsetIDs))
	}
	receipts := make([]receipt, len(messages))
	for i, message := range messages {
		// The client gives batched messages no id, and consumers then see the offset id.
		id := cmp.Or(message.GetProperty(primitive.PropertyUniqueClientMessageIdKeyIndex), offsetIDs[i])
		receipts[i] = receipt{
			queue:       queueOf(result.MessageQueue),
			Offset:      result.QueueOffset + int64(i),
			MsgID:       id,
			OffsetMsgID: offsetIDs[i],
			Status:      statusNames[result.Status],
		}
	}
	return receipts, nil
}
